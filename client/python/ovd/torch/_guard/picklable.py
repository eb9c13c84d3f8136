"""
Lets a guard be pickled wherever its kernel and reference can be, as by torch.save or for a spawned
process.

pickle stores a function as its module and qualified name. A guard has its kernel's, and those lead
to the guard only if it was made by a decorator. Any other is given a name in this module that
spells out how it was made, from which another process makes it again.

A guard of an object, or of its methods, is not a function, since copy.deepcopy would share that.
The copy of a model would then compute with the original's weights.
"""

import base64
import functools
import itertools
import pickle
import sys
import weakref
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from ovd.torch._guard.records import Function

_SEPARATOR = "@"

_guards: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Copyable:
    """A guard that is copied and pickled as `make` and its functions."""

    def __init__(self, guarded: Function, make: Function, *functions: Function) -> None:
        functools.update_wrapper(self, guarded)
        self.__wrapped__ = functions[0]
        self._guarded, self._recipe = guarded, (make, functions)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._guarded(*args, **kwargs)

    def __reduce__(self) -> tuple[Function, tuple[Function, ...]]:
        return self._recipe

    # With these two, torch.compile takes the function. Objects would share one limit on graphs.
    @property
    def _torchdynamo_orig_callable(self) -> Function:
        return self._guarded

    @property
    def _torchdynamo_wrapper_id(self) -> int:
        return id(self)


def _is_only_a_name(function: object) -> bool:
    """Other callables may hold tensors, or state that changes."""
    if isinstance(function, MethodType):
        return isinstance(function.__self__, type)
    return function is None or isinstance(function, FunctionType | BuiltinFunctionType)


def wrap(
    guarded: Function,
    make: Function,
    kernel: Function,
    reference: Function,
    options: dict[str, Any],
) -> Function:
    """Gives what the user gets for `guarded`. `make` takes the rest, and gives such a guard."""
    if not all(map(_is_only_a_name, (kernel, reference, options["make_valid"]))):
        return Copyable(guarded, functools.partial(make, **options), kernel, reference)
    try:
        recipe = pickle.dumps((make, kernel, reference, options))
    except (pickle.PickleError, AttributeError, TypeError):
        return guarded
    import cloudpickle  # type: ignore[import-untyped]

    # cloudpickle also sends to processes that cannot import the kernel.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    label = options["name"].replace(".", "_")
    parts = (label, str(next(_numbers)), base64.b64encode(recipe).decode())
    guarded.__module__, guarded.__qualname__ = __name__, _SEPARATOR.join(parts)
    _guards[guarded.__qualname__] = guarded
    return guarded


def __getattr__(qualified_name: str) -> Function:
    if guarded := _guards.get(qualified_name):
        return guarded
    if _SEPARATOR not in qualified_name:
        raise AttributeError(f"module {__name__!r} has no attribute {qualified_name!r}")
    recipe = base64.b64decode(qualified_name.rpartition(_SEPARATOR)[2])
    make, kernel, reference, options = pickle.loads(recipe)
    # The kernel's module may have bound its name to the guard.
    if kernel.__module__ == __name__ and kernel.__ovd_guard__.pair.name == options["name"]:
        kernel = kernel.__wrapped__
    made: Function = make(kernel, reference, **options)
    _guards[qualified_name] = made
    return made
