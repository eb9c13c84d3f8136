"""grouped_gemm as a PyTorch function, and the ops behind it."""

from typing import Any

import torch
from torch import Tensor

from ovd.torch import _ops

_INPUTS = "Tensor a, Tensor b, Tensor? offs, Tensor? counts"
_SCALES = "Tensor? scale_a=None, Tensor? scale_b=None"
_FP8 = torch.float8_e4m3fn


def _fake(
    a: Tensor, b: Tensor, offs: Tensor | None, counts: Any, out_dtype: torch.dtype, *scales: Any
) -> Tensor:
    groups = a.shape[:1] if offs is None else offs.shape
    sizes = (a.shape[-2], b.shape[-1])
    return a.new_empty((*groups, *sizes) if a.dim() == b.dim() else sizes, dtype=out_dtype)


_run = _ops.direct(
    _ops.define(
        "grouped_gemm",
        f"({_INPUTS}, ScalarType out_dtype, {_SCALES}) -> Tensor",
        _fake,
        has_gradients=True,
    )
)
_run_into = _ops.direct(
    _ops.define(
        "grouped_gemm_into",
        f"(Tensor(a!) out, {_INPUTS}, bool accumulate, {_SCALES}) -> ()",
        lambda *_: None,
    )
)


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    *,
    counts: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """
    A matrix product for each group, in the forms of torch._grouped_mm and in any layout.

    With `counts`, only the first counts[g] rows of each a[g] are computed: the rest are zero, or in
    `out` stay as they were. `out_dtype` is a's or torch.float32. `accumulate` adds to a float32
    `out`. A call with `out` has no gradients. Where no override serves, PyTorch does if it has
    such an op, and otherwise ovd's reference.

    float8_e4m3fn operands need float32 scales, which multiply them. A `scale_a` with as many
    dimensions as `a` means block scaling, and one with fewer the row scaling of
    torch._scaled_grouped_mm. The result is bfloat16 or float32, and has no gradients.
    """
    _ops.refuse_tangents("grouped_gemm", a, b, scale_a, scale_b)
    if out is None:
        if accumulate:
            raise ValueError("ovd: grouped_gemm: accumulate needs `out`")
        out_dtype = out_dtype or (torch.bfloat16 if a.dtype == _FP8 else a.dtype)
        result: Tensor = _run(a, b, offs, counts, out_dtype, scale_a, scale_b)
        return result
    if out_dtype not in (None, out.dtype):
        raise ValueError(f"ovd: grouped_gemm: out is {out.dtype}, and out_dtype is {out_dtype}")
    if torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (a, b, scale_a, scale_b, out)
    ):
        raise ValueError("ovd: grouped_gemm: a tensor requires grad, and `out` supports none")
    _run_into(out, a, b, offs, counts, accumulate, scale_a, scale_b)
    return out
