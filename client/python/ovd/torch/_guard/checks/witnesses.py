"""Changes to a case's inputs, after which the reference gives a second opinion."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.checks import accuracy
from ovd.torch._guard.data.values import pieces

_HALVES = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_SINGLES = {torch.float32: torch.float64, torch.complex64: torch.complex128}


@dataclass(frozen=True)
class Change:
    # For each input and incoming gradient.
    input: Callable[[Tensor], Tensor] = lambda tensor: tensor
    # For what the forward pass saves, which a kernel may keep with fewer bits.
    saved: Callable[[Tensor], Tensor] | None = None
    is_wider: bool = False

    def saved_tensors(self) -> contextlib.AbstractContextManager[object]:
        if self.saved is None:
            return contextlib.nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, self.saved)


def widened(call: Call) -> Change:
    """Converts to the next precision. 8-bit floats stay, since the ops that take them need that."""
    dtypes = {layout.dtype for layout in call.tensors.values()}
    is_coarse = call.modes.autocast or accuracy.unit_of(dtypes) > accuracy.F32_UNIT
    wider = _HALVES if is_coarse else _SINGLES
    return Change(lambda tensor: tensor.to(wider.get(tensor.dtype, tensor.dtype)), is_wider=True)


def _is_mask(tensor: Tensor) -> bool:
    """Of zeros, ones and infinities, which a function may test for exactly."""
    if not tensor.is_floating_point():
        return False
    sizes = (part.float().abs() for (part,) in pieces(tensor))
    return all(bool(((size == 0) | (size == 1) | (size > 6e4)).all()) for size in sizes)


def _moved(tensor: Tensor, unit: float, move: Callable[[Tensor], Tensor]) -> Tensor:
    if not accuracy.is_rounded(tensor.dtype) or tensor.layout != torch.strided:
        return tensor
    moved = tensor.clone()
    wide = torch.float64 if unit < accuracy.F32_UNIT else torch.float32
    for (part,) in pieces(accuracy.plain(moved)):
        part.copy_(move(part.to(wide)))
    return moved


def perturbed(unit: float, draw: int, moves_zeros: bool) -> Change:
    """
    Moves each float by about `unit` of itself. Each odd draw moves the opposite way to the one
    before, so one of the two crosses any threshold that is near. `moves_zeros` breaks every tie.
    """
    seeds = itertools.count(draw // 2 << 20)
    step = unit * (-1) ** draw * (2 if moves_zeros else 1)

    def move_input(tensor: Tensor) -> Tensor:
        generator = torch.Generator(tensor.device).manual_seed(next(seeds))

        def move(values: Tensor) -> Tensor:
            noise = torch.empty_like(values).normal_(generator=generator).mul_(step)
            return values * (1 + noise) + (values == 0) * noise * (1e-3 * moves_zeros)

        # An expanded gradient is all ones, but is no mask.
        is_exact = not moves_zeros and any(tensor.stride()) and _is_mask(accuracy.plain(tensor))
        return tensor if is_exact else _moved(tensor, unit, move)

    def round_anew(values: Tensor) -> Tensor:
        # Equal values must stay equal, as the backward pass of a maximum compares them.
        phase: Tensor = torch.frexp(values).mantissa * (7919.0 + 1009 * (draw // 2))
        return values * phase.sin_().nan_to_num_(0.0).mul_(step).add_(1)

    return Change(move_input, lambda tensor: _moved(tensor, unit, round_anew))
