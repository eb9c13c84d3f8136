"""
SwiGLU on rows whose first half is the gate, and whose second is the up projection. Each backward
pass writes both halves of its gradient into one tensor, where autograd would join them in another
pass.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_silu_backward = torch.ops.aten.silu_backward.grad_input


def factors(gate_up: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """silu(gate) and up * scale."""
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate), up if scale is None else up * scale


def _differentiable_gradients(dy: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """For create_graph, as neither saved factors nor ops with `out` have derivatives."""
    leaves = [x if x.requires_grad else x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(torch.mul(*factors(*leaves)), leaves, dy, create_graph=True)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        active, up = factors(gate_up)
        ctx.save_for_backward(gate_up, active)
        return active * up

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        gate_up, active = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _differentiable_gradients(dy, gate_up)[0]
        d_gate_up = torch.empty_like(gate_up)
        (gate, up), (d_gate, d_up) = gate_up.chunk(2, 1), d_gate_up.chunk(2, 1)
        # d_up holds the gradient of silu(gate) first, which saves a temporary.
        _silu_backward(torch.mul(dy, up, out=d_up), gate, grad_input=d_gate)
        torch.mul(dy, active, out=d_up)
        return d_gate_up


class _ScaledSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, scale: Tensor) -> Tensor:
        active, scaled = factors(gate_up, scale)
        # Save the factors only if every input needs a gradient. Otherwise they would take more
        # memory than transformers' code does.
        kept = (active, scaled) if all(ctx.needs_input_grad) else ()
        ctx.save_for_backward(gate_up, scale, *kept)
        return active * scaled if kept else active.mul_(scaled)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, scale, *kept = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _differentiable_gradients(dy, gate_up, scale)
        gate, up = gate_up.chunk(2, 1)
        if not ctx.needs_input_grad[0]:
            return None, F.silu(gate).mul_(dy).mul_(up).sum(1, keepdim=True)
        d_gate_up = torch.empty_like(gate_up)
        d_gate, d_up = d_gate_up.chunk(2, 1)
        _silu_backward(dy * kept[1] if kept else (up * scale).mul_(dy), gate, grad_input=d_gate)
        d_scaled = dy * kept[0] if kept else F.silu(gate).mul_(dy)
        torch.mul(d_scaled, scale, out=d_up)
        d_scale = d_scaled.mul_(up).sum(1, keepdim=True) if ctx.needs_input_grad[1] else None
        return d_gate_up, d_scale


def swiglu(gate_up: Tensor, scale: Tensor | None = None) -> Tensor:
    """silu(gate) * up, times a column of scales if there is one."""
    if torch.compiler.is_compiling():
        return torch.mul(*factors(gate_up, scale))
    if not torch.is_grad_enabled():
        return Tensor.mul_(*factors(gate_up, scale))
    plain: Callable[..., Tensor] = _SwiGLU.apply
    scaled: Callable[..., Tensor] = _ScaledSwiGLU.apply
    return plain(gate_up) if scale is None else scaled(gate_up, scale)
