"""The body of a patched norm module: ovd where it serves, and otherwise PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ovd.torch import _ops
from ovd.torch._rms_norm import SCHEMA, backward, fake, plain_rstd, save


def _offer_or_compute(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, rounds: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    y, rstd = _offer(x, weight, eps, offset, rounds, dtype)
    if y is None:
        y = x.float()
        rstd = plain_rstd(y, eps)
        y = (y * rstd).to(x.dtype) if rounds else y * rstd
        y = (y if weight is None else y * (weight.float() + offset)).to(dtype)
    return y.contiguous(), rstd.contiguous()


_offer = _ops.define("offer_rms_norm", SCHEMA, fake)
_offer_or_stock = _ops.define("module_rms_norm", SCHEMA, fake, _offer_or_compute)
_ops.library.impl("offer_rms_norm", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_autograd(_offer_or_stock, backward, setup_context=save, lib=_ops.library)


class _Served(torch.autograd.Function):
    """Gives an output that exists already its place in the graph."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float, offset: float, outputs: Any
    ) -> Any:
        ctx.eps, ctx.offset = eps, offset
        ctx.save_for_backward(x, weight, outputs[1])
        return outputs[0]

    backward = staticmethod(backward)


_attach: Callable[..., Tensor] = _Served.apply
_PLAIN_WEIGHTS = (torch.nn.Parameter, Tensor, type(None))
_SERVED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _is_observed() -> bool:
    """Whether something transforms or watches the module's ops, and must find PyTorch's own."""
    if torch.compiler.is_compiling():
        # Releases that have this flag may trace is_exporting() as True under torch.compile too.
        return bool(getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting()))
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or forward_ad._current_level >= 0
    )


def _serve(x: Tensor, weight: Tensor | None, eps: float, offset: float, *rest: Any) -> Any:
    learns = torch.is_grad_enabled() and (
        x.requires_grad or (weight is not None and weight.requires_grad)
    )
    # A graph cannot branch on ovd's answer. A checkpoint must save the same tensors when it runs
    # again, even if a lease has come or gone.
    if torch.compiler.is_compiling() or (
        learns and torch._C._autograd._top_saved_tensors_default_hooks(False)
    ):
        return _offer_or_stock(x, weight, eps, offset, *rest)[0]
    outputs = _offer(x, weight, eps, offset, *rest)
    if learns and outputs[0] is not None:
        # In a tuple, y is not an input, which autograd would hand back as a view.
        return _attach(x, weight, eps, offset, outputs)
    return outputs[0]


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
        or _is_observed()
    ):
        return None
    # Attention may have swapped heads and tokens. Swapped back, the rows are in order of address.
    swapped = x.dim() == 4 and x.stride(1) < x.stride(2)
    y: Tensor | None = _serve(
        x.transpose(1, 2) if swapped else x,
        weight,
        eps,
        weight_offset,
        round_before_weight,
        out_dtype,
    )
    return y.transpose(1, 2) if swapped and y is not None else y
