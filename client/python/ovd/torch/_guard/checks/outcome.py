"""Runs a kernel or a reference once, and records all that it computed or changed."""

import contextlib
import numbers
import random
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.checks import accuracy, aliasing, incoming
from ovd.torch._guard.checks.passes import (
    INPUT,
    STATE,
    Key,
    Passes,
    Tensors,
    input_key,
    number_as_tensor,
)
from ovd.torch._guard.data.values import as_bits, pieces, unexpanded
from ovd.torch._guard.records import Function

FORWARD, BACKWARD = "forward", "backward"
# Surrounds FORWARD or BACKWARD.
Scope = Callable[[str], AbstractContextManager[object]]

_SEED = 0x6F7664


def digest(tensor: Tensor) -> int:
    """A hash of the bits, which spares a trial a second copy of each tensor."""
    tensor = accuracy.plain(tensor)
    total = 0
    for (piece,) in pieces(tensor):
        words = as_bits(piece).long().flatten()
        if piece.element_size() == 8:  # or two changes of sign would cancel
            words = words ^ (words >> 32)
        odd = torch.arange(1, 2 * len(words), 2, device=words.device)
        total = (total * 0x9E3779B97F4A7C15 + int(odd.mul_(words).sum())) % (1 << 64)
    return total


class _Generators:
    """Notices a use of the global random number generators."""

    def __init__(self, device: torch.device) -> None:
        self._torch = [torch.default_generator]
        if device.type == "cuda":
            self._torch.append(torch.cuda.default_generators[device.index])
        self._numpy = sys.modules.get("numpy.random")
        # A function that seeds one would otherwise leave it as its last call did.
        for generator in self._torch:
            generator.manual_seed(_SEED)
        random.seed(_SEED)
        if self._numpy:
            self._numpy.seed(_SEED)
        self._before = self._states()

    def _states(self) -> dict[str, object]:
        numpy = self._numpy.get_state() if self._numpy else None
        return {
            "PyTorch's": [generator.get_state().tolist() for generator in self._torch],
            "Python's": random.getstate(),
            "NumPy's": numpy and (numpy[1].tobytes(), *numpy[2:]),
        }

    def used(self) -> str | None:
        return next((name for name, s in self._states().items() if s != self._before[name]), None)


@dataclass
class Outcome:
    # Each result in words, without its sizes or value: "a tensor", "a number", "None" and so on.
    structure: dict[Key, str] = field(default_factory=dict)
    # The results, the inputs that were changed or asked for, and the gradients.
    tensors: Tensors = field(default_factory=dict)
    differentiable: frozenset[Key] = frozenset()
    incoming: Tensors = field(default_factory=dict)
    # The pass in which each input's contents changed, by leaf index.
    changed: dict[int, str] = field(default_factory=dict)
    changed_incoming: Key | None = None
    # Each result or gradient that shares memory with an input or a result, and that one.
    aliases: set[tuple[Key, Key]] = field(default_factory=set)
    largest_input: float = 0.0
    # Whose generator it drew random numbers from.
    generator: str | None = None

    def digests(self) -> dict[Key, int]:
        return {key: digest(tensor) for key, tensor in self.tensors.items()}

    @property
    def written(self) -> set[int]:
        """The inputs whose contents were recorded, by leaf index."""
        return {key.leaf for key in self.tensors if key.kind == INPUT and key.leaf is not None}


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return "a tensor"
    if isinstance(value, numbers.Number):
        return "a number"
    is_plain = value is None or isinstance(value, str | bytes | torch.dtype | torch.device)
    return repr(value) if is_plain else f"an object of type {type(value).__qualname__}"


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def observe(
    passes: Passes,
    call: Call,
    gradient_for: Callable[[Key, Tensor], Tensor | None],
    *,
    scope: Scope = lambda _: contextlib.nullcontext(),
    keep: Collection[int] | None = None,
    place: Callable[[Tensor], Tensor] = incoming.copy,
    clear_unspecified: Function | None = None,
    copies: bool = False,
    meanwhile: Callable[[], None] = lambda: None,
    overwrites_results: bool = False,
) -> Outcome:
    """
    `keep` has the inputs whose contents are recorded, by default those that the call writes.
    `place` copies an incoming gradient to where the backward pass gets it. With `copies`, the
    outcome shares no memory with the call. `meanwhile` runs straight after the forward pass.
    With `overwrites_results`, the results are zeroed in place before the backward pass.
    """
    assert call.device
    outcome, generators = Outcome(), _Generators(call.device)
    digests = {leaf: digest(tensor) for leaf, tensor in passes.inputs.items()}
    versions = {leaf: _version(tensor) for leaf, tensor in passes.inputs.items()}

    def note_changes(name: str) -> None:
        for leaf, tensor in passes.inputs.items():
            if leaf not in outcome.changed and digest(tensor) != digests[leaf]:
                outcome.changed[leaf] = name

    def record(key: Key, tensor: Tensor, is_copied: bool) -> None:
        tensor = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
        outcome.tensors[key] = tensor.clone() if is_copied else tensor

    def record_results(results: dict[Key, Any], are_copied: bool) -> None:
        for key, value in results.items():
            outcome.structure[key] = _describe(value)
            if isinstance(value, Tensor):
                record(key, value, are_copied or key.kind == STATE)
            elif isinstance(value, numbers.Number):
                record(key, number_as_tensor(value), False)

    with scope(FORWARD):
        passes.forward()
    meanwhile()
    if clear_unspecified:
        with torch.no_grad():
            clear_unspecified(*passes.args, **passes.kwargs)
    note_changes(FORWARD)
    inputs = {input_key(call, leaf): tensor for leaf, tensor in passes.inputs.items()}
    outcome.aliases = aliasing.result_aliases(passes.results, inputs)
    outputs = passes.differentiable()
    outcome.differentiable = frozenset(key for key in outputs if key.kind != INPUT)
    # A backward pass may write over what the forward pass left.
    record_results(passes.results, copies or bool(outputs))
    for leaf, tensor in passes.inputs.items():
        is_written = leaf in outcome.changed or _version(tensor) != versions[leaf]
        if is_written if keep is None else leaf in keep:
            record(input_key(call, leaf), tensor, copies or bool(outputs))

    for key, output in outputs.items():
        if (gradient := gradient_for(key, output)) is not None:
            outcome.incoming[key] = gradient
    if overwrites_results:
        for key in outcome.differentiable - {key for key, _ in outcome.aliases}:
            if key.kind != STATE:
                outputs[key].detach().zero_()
    if outcome.incoming:
        placed = {key: place(gradient) for key, gradient in outcome.incoming.items()}
        given = {key: digest(unexpanded(gradient)) for key, gradient in placed.items()}
        with scope(BACKWARD):
            passes.backward(placed)
        note_changes(BACKWARD)
        for key, gradient in placed.items():
            if digest(unexpanded(gradient)) != given[key]:
                outcome.changed_incoming = key
        outcome.aliases.update(aliasing.aliases(passes.gradients, inputs | passes.results))
        for key, gradient in passes.gradients.items():
            record(key, gradient, copies)
    if call.modes.grad:
        record_results(passes.state(" after the backward pass"), True)
    outcome.generator = generators.used()
    return outcome
