"""The forward pass of transformers' experts modules. Importing this imports transformers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.integrations import moe

from ovd.torch import _ops
from ovd.torch._experts_ops import collect, product, scaled_swiglu, spread

_PLAIN = (nn.Parameter, Tensor)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SILU = (nn.SiLU, type(ACT2FN["silu"]))
_USUAL_GATE = getattr(moe, "_default_apply_gate", NotImplemented)
# Before that, aten's CPU kernel refuses weights that are mapped from a file at an odd address.
_TAKES_CPU = torch.__version__ >= "2.11"


def _takes(x: Tensor, w_in: Tensor, w_out: Tensor) -> bool:
    return (
        type(x) in _PLAIN
        and type(w_in) in _PLAIN
        and type(w_out) in _PLAIN
        and w_in.dtype in _DTYPES
        and w_out.dtype == w_in.dtype
        and (x.is_cuda or (x.is_cpu and _TAKES_CPU))
        and not _ops.is_observed()
    )


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Decoding is bound by the host, where even a cast that does nothing shows."""
    return x if x.dtype == dtype else x.to(dtype)


def _add_bias(rows: Tensor, shares: Tensor, bias: Tensor) -> Tensor:
    """As a product, whose gradient needs no atomics. Autocast would round the rows too."""
    with torch.autocast(rows.device.type, enabled=False):
        return torch.addmm(rows, _cast(shares, rows.dtype), _cast(bias, rows.dtype))


def _activate(module: Any, rows: Tensor, scale: Tensor) -> Tensor:
    gate = module._apply_gate if module.has_gate else module.act_fn
    if getattr(gate, "__func__", None) is _USUAL_GATE and type(module.act_fn) in _SILU:
        return scaled_swiglu(rows, scale)
    return torch.mul(gate(rows), scale)


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """
    An index past the last expert marks a slot that another rank computes. Such slots sort past the
    last offset, where products give zeros, and match no expert's bias. So nothing needs a mask.
    """
    w_in, w_out = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    if not _takes(hidden_states, w_in, w_out):
        stock = moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"]
        out: Tensor = stock(module, hidden_states, top_k_index, top_k_weights)
        return out
    if not module.is_transposed:
        w_in, w_out = w_in.mT, w_out.mT
    dtype, top_k = w_in.dtype, top_k_index.shape[-1]

    # Stable, since the order of the rows is that of the sum in a weight's gradient.
    chosen, order = top_k_index.reshape(-1).sort(stable=True)
    experts = torch.arange(w_in.shape[0], dtype=chosen.dtype, device=chosen.device)
    offs = torch.searchsorted(chosen, experts, right=True, out_int32=True)

    rows = product(spread(_cast(hidden_states, dtype), order, top_k), w_in, offs)
    if module.has_bias:
        bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
        rows = _add_bias(rows, chosen[:, None] == experts, bias)

    # The second product is linear, so the routing weights can go on its narrower side.
    weights = _cast(top_k_weights, dtype)
    rows = _activate(module, rows, weights.reshape(-1, 1).index_select(0, order))
    out = collect(product(_cast(rows, dtype), w_out, offs), order, top_k)
    if module.has_bias:
        shares = ((top_k_index[..., None] == experts) * weights[..., None]).sum(1, dtype=dtype)
        out = _add_bias(out, shares, module.down_proj_bias)
    return _cast(out, hidden_states.dtype)
