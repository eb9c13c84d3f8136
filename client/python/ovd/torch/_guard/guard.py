"""ovd.torch.guard, and the same for the kernels of a library that the job already uses."""

import functools
import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import torch

from ovd import _core
from ovd.torch._guard import picklable
from ovd.torch._guard.compiler import compiled
from ovd.torch._guard.records import Args, Function, GuardError, Kwargs, Options, Pair
from ovd.torch._guard.serving import registry, signatures
from ovd.torch._session import OPS

if TYPE_CHECKING:
    from ovd.torch._guard.serving.dispatcher import Dispatcher

Tokens = Mapping[str | int, int | Sequence[int]]

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,62}")
_TAKEN_NAMES = (*OPS, "reference", "auto")


class Guard:
    """
    A guarded function's state. `call` takes a call's args and kwargs. `call_if_known` also takes a
    function, to which it may pass any call, and does pass one unlike those that `call` has had.
    """

    call: Function
    call_if_known: Function

    def __init__(self, pair: Pair, is_library: bool) -> None:
        self.pair, self._is_library = pair, is_library
        self._changes: Counter[str] = Counter()
        self.forget()
        registry.add(self)

    def __reduce__(self) -> tuple[type["Guard"], tuple[Pair, bool]]:
        return Guard, (self.pair, self._is_library)

    def __del__(self) -> None:
        for dispatcher in list(self._dispatchers):
            dispatcher.close()

    def start(self) -> Function:
        """Gives what serves the first call, and sets `call` to serve the rest."""
        if registry.is_unguarded():
            return functools.partial(pass_on, function=self.pair.kernel)
        serve: Function = functools.partial(
            registry.run_unguarded, self.pair, self._is_library, "error"
        )
        try:
            # A job that calls no guard need not import the rest of this package, or cloudpickle.
            from ovd.torch._guard.functions import watch
            from ovd.torch._guard.serving.dispatcher import Dispatcher

            if session := registry.session():
                pair = watch.unadapted(self.pair)
                dispatcher = Dispatcher(pair, session, self._is_library)
                self._dispatchers.add(dispatcher)
                start_again = functools.partial(_start, weakref.ref(self))
                serve = watch.around(
                    dispatcher.call, dispatcher.is_proven, pair, self._changes, start_again
                )
                self.call_if_known = serve if serve is dispatcher.call else pass_on
        except (GuardError, ImportError) as error:
            if not self._is_library:
                raise
            _core.warn(f"ovd: {self.pair.name} runs unguarded: {str(error).removeprefix('ovd: ')}")
        self.call = serve
        return serve

    def forget(self) -> None:
        # One for each identity that the functions have had. Its own `call` keeps each alive.
        self._dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
        self.call = functools.partial(_first_call, weakref.ref(self))
        self.call_if_known = pass_on

    def renew_leases(self) -> None:
        for dispatcher in list(self._dispatchers):
            dispatcher.renew_leases()

    def await_verdicts(self, deadline: float) -> bool:
        complete = [each.await_verdicts(deadline) for each in list(self._dispatchers)]
        return all(complete)


def pass_on(args: Args, kwargs: Kwargs, function: Function) -> Any:
    return function(*args, **kwargs)


def _start(guard: Callable[[], Guard | None]) -> Function:
    """For the first call, or the first after a change. A strong reference would be a cycle."""
    state = guard()
    assert state
    return state.start()


def _first_call(guard: Callable[[], Guard | None], args: Args, kwargs: Kwargs) -> Any:
    return _start(guard)(args, kwargs)


def _wrap(pair: Pair, is_library: bool) -> Function:
    state = Guard(pair, is_library)
    fallback = pair.kernel if is_library else pair.reference
    traced = compiled.wrap(lambda *args, **kwargs: state.call(args, kwargs), pair, fallback)
    is_compiling = torch.compiler.is_dynamo_compiling

    @functools.wraps(pair.kernel, updated=())
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return traced(*args, **kwargs) if is_compiling() else state.call(args, kwargs)

    # Dynamo limits the graphs for each code object, and guards must not share that limit.
    guarded.__code__ = guarded.__code__.replace()  # type: ignore[attr-defined]
    guarded.__ovd_guard__ = state  # type: ignore[attr-defined]
    return guarded


def _default_name(kernel: Function) -> str:
    while isinstance(kernel, functools.partial):
        kernel = kernel.func
    owner = getattr(kernel, "__self__", None)
    is_apply = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    own = getattr(owner if is_apply else kernel, "__name__", type(kernel).__name__)
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", own.strip("<>"))
    return (f"guarded.{name}" if name.lower() in _TAKEN_NAMES else name)[:63]


def _pair(kernel: Function, reference: Function, name: str | None, **options: Any) -> Pair:
    for role, function in (("kernel", kernel), ("reference", reference)):
        if not callable(function):
            raise TypeError(f"ovd: guard: the {role} is {function!r}: expected a function")
    name = _default_name(kernel) if name is None else name
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise GuardError(
            f"ovd: guard: the name is {name!r}: expected up to 63 letters, digits, '_', '.' and "
            "'-', starting with a letter or '_'"
        )
    if name.lower() in _TAKEN_NAMES:
        raise GuardError(f"ovd: guard: the name {name!r} is one of ovd's own: choose another")
    overwrites = options.pop("overwrites", ())
    return Pair(
        name,
        kernel,
        reference,
        Options(
            overwrites=(overwrites,) if isinstance(overwrites, str | int) else tuple(overwrites),
            parameters=signatures.positional_names(kernel, reference),
            keywords=signatures.keyword_names(kernel, reference),
            **options,
        ),
    )


def _check_options(name: str, options: Options) -> None:
    tolerance, tokens, make_valid = options.tolerance, options.tokens, options.make_valid
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise GuardError(f"ovd: {name}: tolerance is {tolerance!r}: expected a number, 0 or more")
    if tokens is not None and not isinstance(tokens, Mapping):
        raise GuardError(f"ovd: {name}: tokens is {tokens!r}: expected a dict such as {{'x': 0}}")
    if make_valid is not None and not callable(make_valid):
        raise GuardError(f"ovd: {name}: make_valid is {make_valid!r}: expected a function")


@overload
def guard(
    kernel: Function,
    reference: Function,
    *,
    name: str | None = None,
    tokens: Tokens | None = None,
    make_valid: Function | None = None,
    tolerance: float = 0.0,
    overwrites: Sequence[str | int] = (),
) -> Function: ...


@overload
def guard(
    *,
    reference: Function,
    name: str | None = None,
    tokens: Tokens | None = None,
    make_valid: Function | None = None,
    tolerance: float = 0.0,
    overwrites: Sequence[str | int] = (),
) -> Callable[[Function], Function]: ...


def guard(
    kernel: Function | None = None,
    reference: Function | None = None,
    *,
    name: str | None = None,
    tokens: Tokens | None = None,
    make_valid: Function | None = None,
    tolerance: float = 0.0,
    overwrites: Sequence[str | int] = (),
) -> Function:
    """
    Returns a function that gives what `reference` would. It runs `kernel` for each class of call
    that has passed a trial in another process, and `reference` for any other. With no `kernel`, it
    is a decorator.

    name        what policies, ovctl and stats() call it; by default the kernel's own name
    tokens      the dimensions that count tokens, by argument, such as {"q": (0, 2)}
    make_valid  takes a trial's generated arguments, and edits them in place to make them valid
    tolerance   an error to allow besides rounding, such as 1e-3 for products in TF32
    overwrites  the arguments that the kernel may destroy, and "grad_output" for incoming gradients
    """
    if reference is None:
        raise TypeError(
            "ovd: guard needs a reference: guard(kernel, reference), or @guard(reference=...)"
        )

    options: dict[str, Any] = {
        "tokens": tokens,
        "make_valid": make_valid,
        "tolerance": tolerance,
        "overwrites": overwrites,
    }

    def decorate(kernel: Function) -> Function:
        if torch.compiler.is_dynamo_compiling():
            return compiled.make_while_tracing(guard, kernel, reference, name=name, **options)
        pair = _pair(kernel, reference, name, **options)
        if not registry.is_unguarded():
            from ovd.torch._guard.functions import sending

            _check_options(pair.name, pair.options)
            signatures.check_pair(pair)
            sending.check(pair)
        registry.add_name(pair.name)
        guarded = _wrap(pair, is_library=False)
        return picklable.wrap(guarded, guard, kernel, reference, {**options, "name": pair.name})

    return decorate if kernel is None else decorate(kernel)


def guard_library(kernel: Function, reference: Function, *, name: str, **options: Any) -> Function:
    """
    As guard(), for a kernel that the job would run without ovd too. So the kernel runs wherever no
    verdict can be had, and wrong use is only a warning. A call that needs gradients waits for its
    verdict, since the reference may save more for the backward pass than the job has room for.
    `options` are those of records.Options.
    """
    return _wrap(_pair(kernel, reference, name, **options), is_library=True)
