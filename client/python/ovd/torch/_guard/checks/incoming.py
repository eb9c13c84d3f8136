"""The gradients that a trial gives to a backward pass."""

import torch
from torch import Tensor

from ovd.torch._guard.checks import accuracy
from ovd.torch._guard.data.values import pieces, unexpanded

# Random, but leaning towards the output. A term such as a norm's mean(dy * y) would be lost in the
# rounding of an unrelated gradient.
RANDOM = "random"
# One value with strides of 0, as from sum().backward().
EXPANDED = "expanded"
# Small except in the first and last rows, so that a sum over the rows cannot lose one unnoticed.
END_ROWS = "end rows"

# Not 1, which kernels treat specially. It is below 1 so that a kernel which scales its gradient
# last loses no more to underflow than a reference which scales it first.
_SCALAR = 0.625


def generate(output: Tensor, form: str, seed: int) -> Tensor:
    output = output.detach()
    if form == EXPANDED:
        return output.new_ones(()).expand(output.shape)
    if output.numel() == 1:
        return torch.full_like(output, _SCALAR)
    gradient = torch.empty(output.shape, dtype=output.dtype, device=output.device)
    generator = torch.Generator(output.device).manual_seed(seed)
    for target, values in pieces(accuracy.plain(gradient), accuracy.plain(output)):
        noise = torch.empty_like(target, dtype=torch.float32).normal_(generator=generator)
        if form == RANDOM:
            values = values.float().nan_to_num(0.0, 0.0, 0.0)
            lean = values / values.abs().mean(-1, keepdim=True)
            noise += lean.nan_to_num_(0.0, 0.0, 0.0).clamp_(-3, 3) * 0.25
        else:
            noise /= 256
        target.copy_(noise)
    if form == END_ROWS and gradient.numel():
        rows = gradient.view(-1, gradient.shape[-1] if gradient.dim() > 1 else 1)
        for row in {0, len(rows) - 1}:
            rows[row] = rows[row].to(torch.complex64 if rows.is_complex() else torch.float32) * 256
    return gradient


def copy(gradient: Tensor) -> Tensor:
    return unexpanded(gradient).clone().expand(gradient.shape)
