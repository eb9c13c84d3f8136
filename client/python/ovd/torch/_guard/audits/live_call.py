"""Compares a guard's results with its reference's on the job's own data, and never waits."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ovd.torch._guard.audits.live_state import LiveState
from ovd.torch._guard.calls import arguments
from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.checks import accuracy
from ovd.torch._guard.data.values import pieces
from ovd.torch._guard.records import Args, Function, Kwargs, Options, Pair, may_change_state

# A nudge moves an input by its last bit, but at least by what a long sum in f32 may lose.
_LEAST_NUDGE, _MOST_NUDGE = 2.0**-16, 2.0**-7
_NUDGES = 4

# An error is certain if it is this many times the doubt.
CERTAINTY = 4

# Results are compared in pieces. `accuracy.excess` takes this much for each element of one.
_EXCESS_BYTES = 24
_LEAST_PIECE, _MOST_PIECE = 1 << 17, 1 << 21

Change = Callable[[Tensor], Tensor]


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keeps work from autograd, dispatch modes and autocast's cache, which the job also uses."""
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with _disable_current_modes(), torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)


def _tensors(*values: object) -> list[Tensor]:
    return [leaf for leaf in arguments.leaves(values, {}) if isinstance(leaf, Tensor)]


def _declared_leaves(call: Call, options: Options) -> list[int]:
    """The tensors that `overwrites` names, by themselves or by a container of theirs."""
    prefixes = tuple(
        f"{key if isinstance(key, str) else arguments.positional_name(key, options.parameters)}["
        for key in options.overwrites
    )
    return [index for index in call.tensors if f"{call.names[index]}[".startswith(prefixes)]


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _is_real(tensor: Tensor) -> bool:
    """FP8 is left out, since aten has almost no arithmetic for it."""
    return tensor.is_floating_point() and tensor.element_size() > 1


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32 if tensor.element_size() < 4 else torch.float64)


def _strided_copy(tensor: Tensor) -> Tensor:
    """A kernel is proven only for the call's own strides, so they are kept."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


class LiveCall:
    """One call of a guard. Use its methods inside `unobserved`."""

    def __init__(
        self, pair: Pair, notes: Mapping[str, Any], call: Call, args: Args, kwargs: Kwargs
    ) -> None:
        assert call.device is not None
        self._pair, self._notes, self._described, self._device = pair, notes, call, call.device
        self._args, self._kwargs = args, kwargs
        self._leaves = arguments.leaves(args, kwargs)
        # Tensors are keyed by identity, so one that is given twice stays one.
        self._inputs = {id(leaf): leaf for leaf in self._leaves if isinstance(leaf, Tensor)}
        self._written = {id(self._leaves[index]) for index in notes.get("writes", ())}
        self._destroyed = {id(self._leaves[i]) for i in _declared_leaves(call, pair.options)}
        self._trained = [key for key, tensor in self._inputs.items() if tensor.requires_grad]
        self._saved: dict[int, Tensor] = {}
        self._has_gradients: list[bool] = []
        self._piece = _MOST_PIECE
        self.may_change_state = may_change_state(notes)
        # What the trial has learnt of the variables that the reference holds, and their values.
        self._held: Mapping[str, Any] = notes.get("held", {})
        self._state: LiveState | None = None

    def with_leaves(self, leaves: list[Any]) -> "LiveCall":
        """The same call, with other values."""
        args, kwargs = arguments.rebuild(self._args, self._kwargs, leaves)
        other = LiveCall(self._pair, self._notes, self._described, args, kwargs)
        other._piece = self._piece
        return other

    def original_leaves(self) -> list[Any]:
        """The arguments' leaves as they were before the kernel ran."""
        return [self._saved.get(id(leaf), leaf) for leaf in self._leaves]

    def reserve_for_comparing(self, spare_bytes: int) -> int:
        """Takes a part of that memory, and returns the rest."""
        self._piece = min(max(spare_bytes // 4 // _EXCESS_BYTES, _LEAST_PIECE), _MOST_PIECE)
        return spare_bytes - self._piece * _EXCESS_BYTES

    def memory_needed(self, *, careful: bool = False, gradients: bool = False) -> int:
        """An estimate, in bytes, of what running the reference takes."""
        needed = int(self._notes.get("reference_bytes", 0))
        needed += 2 * _bytes(self._inputs[key] for key in self._written)
        needed += 3 * int(self._held.get("bytes", 0))
        if gradients:
            needed = 3 * (needed + _bytes(self._inputs[key] for key in self._trained))
        if careful:
            needed = 3 * (needed + _bytes(filter(_is_real, self._inputs.values())))
        return needed

    def can_be_repeated(self) -> bool:
        """False if an argument that is written overlaps another, since copies would not."""
        return not any(
            each.shares_with != each.same_as
            and {id(self._leaves[index]), id(self._leaves[each.shares_with])} & self._written
            for index, each in self._described.tensors.items()
        )

    def can_check_gradients(self) -> bool:
        """That runs the kernel again, on copies of what it may write. A copy is always aligned."""
        if self._held.get("has_history"):
            return False
        copied = self._written | self._destroyed
        return bool(self._trained) and all(self._inputs[key].data_ptr() % 16 == 0 for key in copied)

    def save_inputs(self) -> None:
        """Call this before the kernel runs."""
        self._saved = {key: self._inputs[key].clone() for key in self._written}
        if self._held:
            self._state = LiveState(self._pair.reference, self._held)

    def restore_inputs(self) -> None:
        if self._state:
            self._state.undo_call()
        for key, saved in self._saved.items():
            self._inputs[key].data.copy_(saved)

    def updates_graph(self) -> bool:
        """Whether the call changes, in place, a tensor that autograd follows."""
        updated = self._written - self._destroyed
        return self._held.get("has_history") or any(key in updated for key in self._trained)

    def answer_with_reference(self, result: object) -> None:
        """Gives the job's tensors the reference's values, and leaves their graph as it is."""
        expected = self.reference_outputs()
        for output, value in zip(self._outputs(result, self._inputs), expected, strict=True):
            output.data.copy_(value)

    def outputs(self, result: object) -> list[Tensor]:
        """The job's own results, and the arguments and state that the call has updated."""
        inputs = self._inputs
        if clear := self._pair.options.clear_unspecified:
            inputs = inputs | {key: inputs[key].clone() for key in self._written}
            self._call(clear, inputs)
        return [inputs.get(id(output), output) for output in self._outputs(result, inputs)]

    def reference_outputs(self) -> list[Tensor]:
        return self._forward(self._pair.reference)

    def errors(self, outputs: list[Tensor], expected: list[Tensor]) -> Tensor:
        """Each output's error as a multiple of what is allowed, or 0 if that cannot be judged."""
        finite = torch.stack([accuracy.is_finite(value).to(self._device) for value in expected])
        return self._excesses(outputs, expected).where(finite, 0)

    def compare_results(self, result: object, *, careful: bool) -> Tensor:
        """Gives `_compare` of the call's outputs."""
        return self._compare(self.outputs(result), self._forward, careful)

    def compare_gradients(self, result: object, *, careful: bool) -> Tensor:
        """Gives `_compare` of the gradients at the job's inputs, for random incoming gradients."""
        self._has_gradients = [output.requires_grad for output in _tensors(result)]
        # The reference goes first, to tell which results have gradients on both sides.
        expected = self._backward(self._pair.reference)
        return self._compare(self._backward(self._pair.kernel), self._backward, careful, expected)

    def _compare(
        self,
        outputs: list[Tensor],
        evaluate: Callable[..., list[Tensor]],
        careful: bool,
        expected: list[Tensor] | None = None,
    ) -> Tensor:
        """
        Gives two rows on the device, with a column for each output. The first has its error. The
        second has the doubt: if `careful`, how far the reference's own answer moves in higher
        precision, or when its inputs are nudged.
        """
        reference = self._pair.reference
        expected = expected or evaluate(reference)
        errors = self.errors(outputs, expected)
        doubts = torch.zeros_like(errors)
        for moved in self._other_answers(evaluate) if careful else ():
            doubts = doubts.maximum(self._excesses(moved, expected))
            moved.clear()
        return torch.stack([errors, doubts])

    def _excesses(self, outputs: list[Tensor], expected: list[Tensor]) -> Tensor:
        allowed, floor = self._notes["allowed"], self._notes.get("floor", 0.0)
        excesses = []
        for output, value in zip(outputs, expected, strict=True):
            if output.shape != value.shape:
                raise ValueError("the results' sizes differ")
            worst = torch.zeros((), dtype=torch.float32, device=self._device)
            for got, wanted in pieces(output, value, limit=self._piece):
                worst = worst.maximum(accuracy.excess(got.to(wanted.dtype), wanted, allowed, floor))
            excesses.append(worst)
        return torch.stack(excesses)

    def _other_answers(self, evaluate: Callable[..., list[Tensor]]) -> Iterator[list[Tensor]]:
        generator = torch.Generator(self._device).manual_seed(0)
        least = min(max(_LEAST_NUDGE, self._pair.options.tolerance), _MOST_NUDGE)

        def nudge(tensor: Tensor) -> Tensor:
            """Shrinks half of the elements, so that values stay within any range that has 0."""
            if tensor.device != self._device:
                return tensor
            step = max(torch.finfo(tensor.dtype).eps, least)
            factors = torch.empty_like(tensor).bernoulli_(generator=generator)
            return factors.mul_(-step).add_(1).mul_(tensor)

        for _ in range(_NUDGES):
            yield evaluate(self._pair.reference, nudge)
        try:
            with torch._C._DisableAutocast():
                wide = evaluate(self._pair.reference, _widen)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            # Many references take only some dtypes.
            return
        yield wide

    def _outputs(self, result: object, inputs: Mapping[int, Tensor]) -> list[Tensor]:
        updated = self._written - self._destroyed
        held = self._state.tensors() if self._state else ()
        return [*_tensors(result), *(inputs[key] for key in inputs if key in updated), *held]

    def _originals(self, change: Change | None) -> dict[int, Tensor]:
        """The inputs as they were before the call. They must not be written to."""
        found = {key: tensor.detach() for key, tensor in (self._inputs | self._saved).items()}
        return {
            key: change(each) if change and _is_real(each) else each for key, each in found.items()
        }

    def _call(self, function: Function, inputs: Mapping[int, Tensor]) -> object:
        leaves = [inputs.get(id(leaf), leaf) for leaf in self._leaves]
        args, kwargs = arguments.rebuild(self._args, self._kwargs, leaves)
        return function(*args, **kwargs)

    def _forward(self, function: Function, change: Change | None = None) -> list[Tensor]:
        inputs = self._originals(change)
        inputs |= {key: inputs[key].clone() for key in self._written}
        with self._as_before_call(function):
            result = self._call(function, inputs)
            if clear := self._pair.options.clear_unspecified:
                self._call(clear, inputs)
            return [
                each.clone() if self.may_change_state else each
                for each in self._outputs(result, inputs)
            ]

    def _as_before_call(self, function: Function) -> contextlib.AbstractContextManager[None]:
        if not self._state:
            return contextlib.nullcontext()
        return self._state.as_before_call(is_reference=function is self._pair.reference)

    def _backward(self, function: Function, change: Change | None = None) -> list[Tensor]:
        with self._as_before_call(function):
            return self._gradients(function, change)

    def _gradients(self, function: Function, change: Change | None) -> list[Tensor]:
        inputs = self._originals(change)
        sources = [inputs[key].requires_grad_() for key in self._trained]
        # These hooks take the place of the job's, such as those of a checkpoint.
        hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with torch.enable_grad(), hooks:
            inputs |= {key: _strided_copy(inputs[key]) for key in self._written | self._destroyed}
            results = _tensors(self._call(function, inputs))
        pairs = zip(results, self._has_gradients, strict=True)
        self._has_gradients = [had and each.requires_grad for each, had in pairs]
        outputs = [each for each, has in zip(results, self._has_gradients, strict=True) if has]
        # Each run gets the same incoming gradients, whatever its dtypes.
        generator = torch.Generator(self._device).manual_seed(0)
        incoming = [
            torch.empty(each.shape, dtype=torch.bfloat16, device=self._device)
            .normal_(generator=generator)
            .to(each)
            for each in outputs
        ]
        with torch._C._DisableAutocast():
            return list(torch.autograd.grad(outputs, sources, incoming, materialize_grads=True))
