"""Changes to a case's inputs, after which the reference gives a second opinion."""

from collections.abc import Callable

import torch
from torch import Tensor

from ovd.torch._guard import accuracy
from ovd.torch._guard.call_class import Call

_HALVES = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_SINGLES = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def widener(call: Call) -> Callable[[Tensor], Tensor]:
    """Converts to the next precision. 8-bit floats stay, since the ops that take them need that."""
    dtypes = {layout.dtype for layout in call.tensors.values()}
    is_coarse = call.modes.autocast or accuracy.unit_of(dtypes) > accuracy.F32_UNIT
    wider = _HALVES if is_coarse else _SINGLES
    return lambda tensor: tensor.to(wider.get(tensor.dtype, tensor.dtype))


def _is_mask(tensor: Tensor) -> bool:
    """Of zeros, ones and infinities, which a function may test for exactly."""
    parts = accuracy.pieces(accuracy.piece_size(tensor), tensor)
    sizes = (part.float().abs() for (part,) in parts)
    return all(bool(((size == 0) | (size == 1) | (size > 6e4)).all()) for size in sizes)


def perturber(unit: float, draw: int, moves_zeros: bool) -> Callable[[Tensor], Tensor]:
    """
    Moves each float by about `unit` of itself. Each odd draw moves the opposite way to the one
    before, so one of the two crosses any threshold that is near. `moves_zeros` breaks every tie.
    """
    seeds = iter(range(draw // 2 << 20, 1 << 62))
    step = unit * (-1) ** draw * (2 if moves_zeros else 1)

    def perturb(tensor: Tensor) -> Tensor:
        generator = torch.Generator(tensor.device).manual_seed(next(seeds))
        if not accuracy.is_rounded(tensor.dtype):
            return tensor
        # An expanded gradient is all ones, but is no mask.
        if not moves_zeros and any(tensor.stride()) and _is_mask(accuracy.plain(tensor)):
            return tensor
        moved = tensor.clone()
        wide = torch.float64 if unit < accuracy.F32_UNIT else torch.float32
        for (part,) in accuracy.pieces(accuracy.piece_size(tensor), accuracy.plain(moved)):
            noise = torch.empty(part.shape, dtype=wide, device=part.device)
            noise.normal_(generator=generator).mul_(step)
            values = part.to(wide)
            values = values * (1 + noise) + (values == 0) * noise * (1e-3 * moves_zeros)
            part.copy_(values)
        return moved

    return perturb
