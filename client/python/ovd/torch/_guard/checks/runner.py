"""Runs a trial's kernel and reference on its cases, under the worker's deadlines and memory."""

import contextlib
import functools
import gc
import re
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from ovd.torch._guard.calls.call_class import Call, leaves, rebuild
from ovd.torch._guard.checks import accuracy, incoming, outcome
from ovd.torch._guard.checks.held_state import HeldState
from ovd.torch._guard.checks.outcome import BACKWARD, FORWARD, Outcome, Scope
from ovd.torch._guard.checks.passes import RESULT, Key, Passes
from ovd.torch._guard.checks.witnesses import Change
from ovd.torch._guard.data import inputs
from ovd.torch._guard.data.cases import Case
from ovd.torch._guard.data.fenced_memory import Memory
from ovd.torch._guard.data.values import unexpanded
from ovd.torch._guard.records import Args, Function, GuardError, Kwargs, Pair, Verdict

_T = TypeVar("_T")

# Bytes for new memory. The first makes a NaN in every float type, and the second a finite value.
POISONS = (0xFF, 0x5A)

# What a job may do around a call, in the words of a denial.
INTERLEAVED = "once another call has followed its forward pass"
REFILLED = "after a call on the same tensors with other values"
OVERWRITTEN = "once the results have been changed in place"

_OTHER_SEED = 1 << 20
_LARGE_BYTES = 64 << 20
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|_STATUS_ALLOC_FAILED", re.IGNORECASE)
_OTHER_SIGNATURE = re.compile(
    r"positional argument|keyword(-only)? argument|multiple values for|combination of arguments"
)


class Monitor(Protocol):
    """What a trial needs of its worker."""

    @property
    def memory_limit(self) -> int: ...

    def stage(self, kind: str, text: str) -> AbstractContextManager[None]:
        """Gives a block the deadline for "compile", "launch" or "reference". Blocks may nest."""

    def on_death(self, verdict: Verdict | None) -> None:
        """Sets what to report in place of a denial if the worker hangs or dies."""

    def reserve(self, bytes: int) -> bool:
        """Asks to hold that many bytes of the device in all."""


class Failure(Exception):
    """The kernel has failed a check."""

    def __init__(self, reason: str, detail: str, evidence: str = "", place: object = None) -> None:
        super().__init__(detail)
        self.reason, self.detail, self.evidence = reason, detail, evidence
        # Equal for two failures with about the same wrong value in the same element.
        self.place = place
        # The names of held tensors that it should have left alone.
        self.strays: list[str] = []


class Raised(Failure):
    """The kernel raised an exception, and left the process able to go on."""


class Untried(Exception):
    """A case could not be judged, which is no evidence against the kernel."""


class NoMemory(Untried):
    pass


class Refused(Untried):
    """The reference raised an exception."""


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError | OSError) and bool(_NO_MEMORY.search(str(error)))
    )


def _summary(error: Exception, case: Case) -> str:
    """A message may quote the job's values."""
    lines = [] if case.is_live else str(error).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]])


def _evidence(error: Exception, case: Case) -> str:
    if case.is_live:
        return "".join(traceback.format_tb(error.__traceback__, limit=-8))
    return "".join(traceback.format_exception(error, limit=-8))[-3500:]


def _rejects_arguments(error: Exception) -> bool:
    """Whether the call itself failed to bind, and not some call inside the function."""
    if not isinstance(error, TypeError) or not _OTHER_SIGNATURE.search(str(error)):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    return all(module.startswith(("ovd.", "torch.", "contextlib")) for module in modules)


class Runner:
    def __init__(self, pair: Pair, call: Call, monitor: Monitor, state: HeldState) -> None:
        assert call.device
        self.state = state
        self.pair, self.call, self.monitor, self.device = pair, call, monitor, call.device
        self.reserved_bytes = self.used_bytes = 0
        self.compile_s = 0.0
        self._compiled: set[object] = set()

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def has_faulted(self) -> bool:
        """A GPU fault leaves the process unable to run anything more."""
        try:
            self.synchronize()
        except RuntimeError:
            return True
        return False

    def with_memory(self, least: int, action: Callable[[], _T]) -> _T:
        """Runs `action`, which needs `least` bytes or more, again with more if it runs out."""
        limit = self.monitor.memory_limit
        if least > limit:
            raise NoMemory(f"the trial needs over {least >> 20} MiB, and may use {limit >> 20} MiB")
        tried = -1
        for wanted in (min(2 * least, limit), limit):
            self._reserve(wanted)
            if self.reserved_bytes < least or self.reserved_bytes == tried:
                break
            tried, self.used_bytes = self.reserved_bytes, max(self.used_bytes, least)
            try:
                return action()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()
            self._release_cache()
        raise NoMemory(f"the trial needs more than the {self.reserved_bytes >> 20} MiB that it got")

    def _reserve(self, wanted: int) -> None:
        # The limit follows the free memory, so it may have fallen a little by the time of asking.
        for size in (wanted, wanted * 7 // 8):
            if size > self.reserved_bytes and self.monitor.reserve(size):
                self.reserved_bytes = size

    def _release_cache(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _signature_error(self, role: str, error: Exception) -> GuardError:
        return GuardError(
            f"ovd: {self.pair.name}: the {role} does not take the call's arguments "
            f"({self.call.text}): {error}"
        )

    @contextlib.contextmanager
    def reference_stage(self, case: Case) -> Iterator[None]:
        """Turns an exception into Refused."""
        try:
            with self.monitor.stage("reference", f"the reference on {case.text}"):
                yield
                self.synchronize()
        except (Failure, Untried, GuardError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if _rejects_arguments(error):
                raise self._signature_error("reference", error) from None
            raise Refused(f"the reference failed on {case.text}: {_summary(error, case)}") from None

    @contextlib.contextmanager
    def kernel_stage(self, case: Case, name: str, is_first: bool) -> Iterator[None]:
        """Turns an exception into a Failure. `name` is FORWARD or BACKWARD."""
        text = f"the backward pass on {case.text}" if name == BACKWARD else f"on {case.text}"
        self.synchronize()
        start = time.monotonic()
        try:
            with self.monitor.stage("compile" if is_first else "launch", text):
                yield
                self.synchronize()
            self.compile_s += is_first * (time.monotonic() - start)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if _rejects_arguments(error) and name != BACKWARD:
                raise self._signature_error("kernel", error) from None
            where = "the backward pass" if name == BACKWARD else "the kernel"
            detail = f"{where} raised {_summary(error, case)}"
            if self.has_faulted():
                raise Failure("launch_fault", detail, _evidence(error, case)) from None
            reason = "compile_error" if is_first else "launch_fault"
            raise Raised(reason, detail, _evidence(error, case)) from None

    def _without_random_numbers(self, role: str, run: Callable[[], Outcome]) -> Outcome:
        found = run()
        # A first call may import or compile something that draws.
        if found.generator:
            del found
            found = run()
        if found.generator:
            raise GuardError(
                f"ovd: {self.pair.name}: the {role} draws random numbers from {found.generator} "
                "generator, so its results cannot be checked: draw them outside, and pass them in"
            )
        return found

    def passes(
        self, function: Function, case: Case, arguments: tuple[Args, Kwargs], autocasts: bool = True
    ) -> Passes:
        """Prepares a call, and gives the functions the state that the case starts from."""
        self.state.reset(zeroes=case.state == "zeroed")
        return Passes(function, self.call, *arguments, self.state.results, autocasts)

    def _probe(
        self, case: Case, are_other: bool, context: AbstractContextManager[Any]
    ) -> list[Any]:
        """held_state.Probe."""
        case = replace(case, seed=_OTHER_SEED) if are_other else case
        passes = Passes(self.pair.reference, self.call, *inputs.make(case, None))
        with context:
            passes.forward()
        outputs = passes.differentiable().items()
        if outputs:
            seed = _OTHER_SEED * are_other
            passes.backward({k: incoming.generate(v, incoming.RANDOM, seed) for k, v in outputs})
        return [*passes.results.values(), *passes.gradients.values()]

    def study_state(self, case: Case) -> None:
        with self.reference_stage(case):
            self.state.study(functools.partial(self._probe, case))

    def expect(self, case: Case, form: str) -> Outcome:
        """Runs the reference, and makes incoming gradients of that form for its outputs. The
        results are copies, as it may return a buffer that its next call, or the kernel, writes."""

        def run() -> Outcome:
            seeds = iter(range(1 << 30))
            passes = self.passes(self.pair.reference, case, inputs.make(case, None))
            largest = max(map(accuracy.largest, passes.inputs.values()))
            with self.state.other_changes() as names:
                found = outcome.observe(
                    passes,
                    self.call,
                    lambda _, output: incoming.generate(output, form, next(seeds)),
                    clear_unspecified=self.pair.options.clear_unspecified,
                    copies=True,
                    **self._around("", passes, case, lambda _: contextlib.nullcontext),
                )
            if names:
                del passes, found
                self.state.learn(names, functools.partial(self._probe, case))
                return run()
            found.largest_input = largest
            return found

        with self.reference_stage(case):
            return self._without_random_numbers("reference", run)

    def expect_again(
        self, case: Case, expected: Outcome, change: Change, sequence: str = ""
    ) -> Outcome:
        """Runs the reference with each input and incoming gradient put through `change`.
        `sequence` is as for run_plain()."""

        def changed_arguments() -> Passes:
            args, kwargs = inputs.make(case, None)
            values = leaves(args, kwargs)
            changed: dict[int, Tensor] = {}
            for value in values:
                if isinstance(value, Tensor) and id(value) not in changed:
                    changed[id(value)] = change.input(value.detach()).requires_grad_(
                        value.requires_grad
                    )
            arguments = rebuild(args, kwargs, [changed.get(id(value), value) for value in values])
            return self.passes(self.pair.reference, case, arguments, autocasts=not change.is_wider)

        with self.reference_stage(case):
            passes = changed_arguments()
            return outcome.observe(
                passes,
                self.call,
                lambda key, _: expected.incoming.get(key),
                scope=lambda _: change.saved_tensors(),
                keep=expected.written,
                place=lambda gradient: change.input(incoming.copy(gradient)),
                clear_unspecified=self.pair.options.clear_unspecified,
                copies=True,
                **self._around(sequence, passes, case, lambda _: contextlib.nullcontext),
            )

    def _scope(self, case: Case, passes: Passes, form: str, inner: Scope) -> Scope:
        # A kernel may compile for any sizes and scalars, for a count that it reads from a mask,
        # and for a position that it holds.
        signature = tuple(
            (value.shape, value.stride(), accuracy.is_rounded(value.dtype) or outcome.digest(value))
            if isinstance(value, Tensor)
            else repr(value)
            for value in leaves(passes.args, passes.kwargs)
        )

        @contextlib.contextmanager
        def scope(name: str) -> Iterator[None]:
            key = (signature, name, name == BACKWARD and form == incoming.EXPANDED)
            is_first = key not in self._compiled or bool(case.state)
            with self.kernel_stage(case, name, is_first), inner(name):
                yield
            self._compiled.add(key)

        return scope

    def _observe_kernel(
        self,
        case: Case,
        form: str,
        expected: Outcome | None,
        memory: Memory | None,
        inner: Scope,
        sequence: str = "",
    ) -> Outcome:
        def gradient_for(key: Key, output: Tensor) -> Tensor | None:
            given = expected.incoming.get(key) if expected else None
            if given is not None and (given.shape, given.device) == (output.shape, output.device):
                return given
            # This shows whether the kernel differentiates what the reference detaches.
            return incoming.generate(output, form, 0) if key.kind == RESULT else None

        def place(gradient: Tensor) -> Tensor:
            if memory is None or gradient.device != self.device:
                return incoming.copy(gradient)
            source = unexpanded(gradient)
            name = "an incoming gradient"
            placed = memory.empty_strided(source.shape, source.stride(), source.dtype, name)
            return placed.copy_(source).expand(gradient.shape)

        passes = self.passes(self.pair.kernel, case, inputs.make(case, memory))
        with self.state.stray_writes() as strays:
            found = outcome.observe(
                passes,
                self.call,
                gradient_for,
                scope=self._scope(case, passes, form, inner),
                keep=expected.written if expected else (),
                place=place,
                clear_unspecified=self.pair.options.clear_unspecified,
                copies=memory is not None and expected is not None,
                **self._around(sequence, passes, case, lambda p: self._scope(case, p, form, inner)),
            )
        if strays:
            detail = f"the kernel changed the held tensor {min(strays)}, and the reference does not"
            failure = Failure("stray_write", detail)
            failure.strays = sorted(set(strays.values()))
            raise failure
        return found

    def run_fenced(
        self, case: Case, form: str, expected: Outcome | None, placement: str, poison: int
    ) -> Outcome:
        """Runs the kernel on fenced memory. With no `expected`, it keeps no results."""

        def run() -> Outcome:
            # Fenced memory comes from the driver, and not from what PyTorch has cached.
            if self.reserved_bytes > _LARGE_BYTES:
                self._release_cache()
            with Memory(self.device, placement) as memory:
                found = self._observe_kernel(
                    case, form, expected, memory, lambda _: memory.intercept(poison)
                )
                if stray := memory.stray_write():
                    raise Failure("stray_write", stray)
                return found if expected else Outcome(generator=found.generator)

        return self._without_random_numbers("kernel", run)

    def run_plain(
        self, case: Case, form: str, expected: Outcome, inner: Scope, sequence: str = ""
    ) -> Outcome:
        """Runs the kernel on ordinary memory, with each pass inside `inner`. `sequence` may be
        INTERLEAVED, REFILLED or OVERWRITTEN."""
        return self._observe_kernel(case, form, expected, None, inner, sequence)

    def _around(
        self, sequence: str, passes: Passes, case: Case, scope: Callable[[Passes], Scope]
    ) -> dict[str, Any]:
        """Does what comes before the call in a sequence. Gives observe()'s options for the rest."""
        other_case = replace(case, seed=_OTHER_SEED)

        def forward(each: Passes) -> None:
            with scope(each)(FORWARD):
                each.forward()

        def refill(source: Case) -> None:
            values = leaves(*inputs.make(source, None))
            for leaf, tensor in passes.inputs.items():
                unexpanded(tensor.detach()).copy_(unexpanded(values[leaf].detach()))

        def other_call() -> None:
            forward(Passes(passes.function, self.call, *inputs.make(other_case, None)))

        def next_layer() -> None:
            with self.state.kept():
                other_call()

        if case.state == "after a call":
            other_call()
        if sequence == REFILLED:  # as by an optimiser's step
            refill(other_case)
            forward(passes)
            refill(case)
            self.state.reset()
        if sequence == INTERLEAVED:
            return {"meanwhile": next_layer}
        return {"overwrites_results": sequence == OVERWRITTEN}
