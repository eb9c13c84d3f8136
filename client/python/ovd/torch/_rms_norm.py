"""rms_norm as a PyTorch op, with its gradients, and as the body of a model's norm module."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ovd.torch import _ops

_SCHEMA = (
    "(Tensor x, Tensor? weight, float eps, float weight_offset, bool round_before_weight, "
    "ScalarType out_dtype) -> (Tensor, Tensor)"
)
Gradients = tuple[Tensor | None, Tensor | None]


def _fake(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    rstd = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=options[-1]), rstd


def _rstd(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def _offer_or_compute(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, rounds: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    y, rstd = _offer(x, weight, eps, offset, rounds, dtype)
    if y is None:
        y = x.float()
        rstd = _rstd(y, eps)
        y = (y * rstd).to(x.dtype) if rounds else y * rstd
        y = (y if weight is None else y * (weight.float() + offset)).to(dtype)
    return y.contiguous(), rstd.contiguous()


_run = _ops.define("rms_norm", _SCHEMA, _fake)
_offer = _ops.define("offer_rms_norm", _SCHEMA, _fake)
_offer_or_stock = _ops.define("module_rms_norm", _SCHEMA, _fake, _offer_or_compute)
_ops.library.impl("offer_rms_norm", torch.library.fallthrough_kernel, "Autograd")


def plain_gradients(
    dy: Tensor, x: Tensor, dims: int, rstd: Tensor, weight: Tensor | None, wanted: list[bool]
) -> Gradients:
    """In rstd's dtype, for a norm over the last `dims` dimensions."""
    dy, u = dy.to(rstd.dtype), x * rstd
    dx = dweight = None
    if wanted[0]:
        g = dy if weight is None else dy * weight.conj()
        mean = (g * u.conj()).mean(tuple(range(-dims, 0)), keepdim=True)
        dx = rstd.conj() * (g - u.conj() * mean)
    if wanted[1] and weight is not None:
        dweight = (dy * u.conj()).sum_to_size(weight.shape)
    return dx, dweight


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, ctx.eps, ctx.offset = inputs[:4]
    ctx.save_for_backward(x, weight, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    """Autograd casts each gradient to its input's dtype."""
    if dy is None:
        return (None,) * 6
    x, weight, rstd = ctx.saved_tensors
    wanted = [ctx.needs_input_grad[0], weight is not None and ctx.needs_input_grad[1]]
    if ctx.offset:
        weight = weight.float() + ctx.offset
    if torch.is_grad_enabled():
        # For a second derivative, rstd must be seen to depend on x.
        gradients = plain_gradients(dy, x, 1, _rstd(x.float(), ctx.eps), weight, wanted)
    elif not x.is_cuda or x.numel() == 0:
        gradients = plain_gradients(dy, x, 1, rstd, weight, wanted)
    else:
        if dy.dtype != x.dtype or (weight is not None and weight.dtype != x.dtype):
            dy, x, weight = dy.float(), x.float(), None if weight is None else weight.float()
        gradients = torch.ops.aten._fused_rms_norm_backward.default(
            dy.contiguous(), x.contiguous(), x.shape[-1:], rstd, weight, wanted
        )
    return (*gradients, None, None, None, None)


for _op in (_run, _offer_or_stock):
    torch.library.register_autograd(_op, _backward, setup_context=_save, lib=_ops.library)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """
    x * rsqrt(mean(x * x) + eps) * (weight + weight_offset), over the last dimension.

    `round_before_weight` rounds to x's dtype before the weight is applied. `out_dtype` is x's or
    torch.float32. Where no override serves, ovd's reference does.
    """
    y: Tensor = _run(x, weight, eps, weight_offset, round_before_weight, out_dtype or x.dtype)[0]
    return y


class _Served(torch.autograd.Function):
    """Gives an output that exists already its place in the graph."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float, offset: float, y: Any, rstd: Any
    ) -> Any:
        ctx.eps, ctx.offset = eps, offset
        ctx.save_for_backward(x, weight, rstd)
        return y[0]

    backward = staticmethod(_backward)


_PLAIN_WEIGHTS = (torch.nn.Parameter, Tensor, type(None))
_SERVED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def module_rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    out_dtype: torch.dtype,
) -> Tensor | None:
    """None if the module is to run its own code. The shim must have been loaded."""
    if (
        type(x) is not Tensor
        or type(weight) not in _PLAIN_WEIGHTS
        or x.dtype not in _SERVED_DTYPES
        or out_dtype not in _SERVED_DTYPES
        or not (x.is_cuda or x.is_cpu)
    ):
        return None
    call = (x, weight, eps, weight_offset, round_before_weight, out_dtype)
    y: Tensor | None
    if torch.compiler.is_compiling():
        # Releases that have this flag may trace is_exporting() as True under torch.compile too.
        exports = getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting())
        y = None if exports else _offer_or_stock(*call)[0]
        return y
    # Whatever transforms or watches the module's ops must see PyTorch's own.
    if (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or forward_ad._current_level >= 0
    ):
        return None
    learns = torch.is_grad_enabled() and (
        x.requires_grad or (weight is not None and weight.requires_grad)
    )
    # A checkpoint must save the same tensors when it runs again, even if a lease has come or gone.
    if learns and torch._C._autograd._top_saved_tensors_default_hooks(False):
        y = _offer_or_stock(*call)[0]
        return y
    y, rstd = _offer(*call)
    if learns and y is not None:
        # In a list, y is not an input, which autograd would hand back as a view.
        y = _Served.apply(x, weight, eps, weight_offset, [y], rstd)  # type: ignore[no-untyped-call]
    return y
