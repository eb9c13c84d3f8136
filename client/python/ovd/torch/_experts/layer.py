"""What ovd computes for one of transformers' experts modules. This imports transformers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.integrations import moe

from ovd.torch._experts.ops import (
    bias_rows,
    cast,
    collect,
    product,
    scaled_product,
    spread,
    unsort,
    weighted_sum,
)
from ovd.torch._experts.swiglu import factors, swiglu

_SILU = (nn.SiLU, type(ACT2FN["silu"]))
_USUAL_GATE = getattr(moe, "_default_apply_gate", NotImplemented)
# An f16 row is scaled down no further than to this magnitude, which is far from the subnormals.
_F16_ROW_FLOOR = 2.0**-4
_F16_LEAST = 2.0**-24


def projections(module: Any) -> tuple[Tensor, Tensor]:
    return module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj


def _is_swiglu(module: Any, gate: Any) -> bool:
    if getattr(gate, "__func__", None) is not _USUAL_GATE:
        return False
    act = module.act_fn
    return type(act) in _SILU and not (act._forward_hooks or act._forward_pre_hooks)


def _f16_scale(weights: Tensor, a: Tensor, factor: Tensor | None) -> Tensor:
    """
    In f16, a row's routing weight is split in two, and this is the part applied before the down
    projection. It is at most 1, so it makes no value larger. For a large row with a small weight it
    is the whole weight, so a product that fits f16 only once weighted does not overflow.
    """
    largest = torch.linalg.vector_norm(a.detach(), torch.inf, 1, keepdim=True).float()
    if factor is not None:
        largest = largest * torch.linalg.vector_norm(factor.detach(), torch.inf, 1, keepdim=True)
    scale = torch.maximum(weights.detach().abs(), _F16_ROW_FLOOR / largest)
    return scale.nan_to_num(1.0).clamp(_F16_LEAST, 1.0).half()


def compute(
    module: Any, x: Tensor, index: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor
) -> Tensor:
    """
    `w_in` and `w_out` are the module's projections. An index past the last expert marks a slot that
    another rank computes. Such slots sort past the last offset, where products ignore their rows
    and give zeros.
    """
    if not module.is_transposed:
        w_in, w_out = w_in.mT, w_out.mT
    count, inner, width = w_out.shape
    dtype, top_k, has_bias = w_in.dtype, index.shape[-1], module.has_bias
    is_f16 = dtype == torch.float16
    gate = module._apply_gate if module.has_gate else module.act_fn
    is_swiglu = _is_swiglu(module, gate)

    # The sort is stable, since the order of the rows decides the order of summing a weight's
    # gradient.
    chosen, order = index.reshape(-1).sort(stable=True)
    experts = torch.arange(count, dtype=chosen.dtype, device=chosen.device)
    offs = torch.searchsorted(chosen, experts, right=True, out_int32=True)

    # In f16, x is cast after it is spread, since its gradient is a sum that may not fit f16.
    rows = cast(spread(x, order, top_k), dtype) if is_f16 else spread(cast(x, dtype), order, top_k)
    rows = product(rows, w_in, offs)
    if has_bias:
        bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
        rows = rows + bias_rows(cast(bias, dtype), chosen)

    # The down projection is linear, so the routing weights can go before it. That saves passes and
    # memory if its input is at most half as wide as its output, but it needs f32's range.
    weighs_first = 2 * inner <= width and not is_f16 and not has_bias
    weights = cast(weights, torch.float32 if is_f16 else dtype)
    if not (weighs_first and is_swiglu):
        # Zero the weights of other ranks' slots. Scaled SwiGLU needs no mask: its rows there are
        # zero, and only products read them.
        weights = weights.masked_fill(index >= count, 0)

    if weighs_first:
        scale = weights.reshape(-1, 1).index_select(0, order)
        rows = swiglu(rows, scale) if is_swiglu else cast(gate(rows) * scale, dtype)
        rows = product(rows, w_out, offs)
        return cast(collect(rows, order, top_k), x.dtype)

    if is_f16:
        factor, rows = factors(rows) if is_swiglu else (None, gate(rows))
        scale = _f16_scale(weights.reshape(-1, 1).index_select(0, order), rows, factor)
        rows = scaled_product(scale, rows, factor, w_out, offs)
        del factor
        weights = weights / unsort(scale, order).view(weights.shape)
    else:
        rows = swiglu(rows) if is_swiglu else cast(gate(rows), dtype)
        rows = product(rows, w_out, offs)
    if has_bias:
        bias = bias_rows(cast(module.down_proj_bias, dtype), chosen)
        rows = rows + (bias.mul_(scale) if is_f16 else bias)
        del bias
    rows = unsort(rows, order)
    return weighted_sum(rows, weights, x.dtype)
