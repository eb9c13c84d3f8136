"""grouped_gemm as a PyTorch op, with its gradients."""

from typing import Any

import torch
from torch import Tensor

from ovd.torch import _ops

_INPUTS = "Tensor a, Tensor b, Tensor? offs, Tensor? counts"


def _fake(a: Tensor, b: Tensor, offs: Tensor | None, _: Any, out_dtype: torch.dtype) -> Tensor:
    groups = a.shape[:1] if offs is None else offs.shape
    sizes = (a.shape[-2], b.shape[-1])
    return a.new_empty((*groups, *sizes) if a.dim() == b.dim() else sizes, dtype=out_dtype)


_run = _ops.define("grouped_gemm", f"({_INPUTS}, ScalarType out_dtype) -> Tensor", _fake)
_run_into = _ops.define(
    "grouped_gemm_into", f"(Tensor(a!) out, {_INPUTS}, bool accumulate) -> ()", lambda *_: None
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """Each gradient is a product of another form, over the same groups."""
    a, b, offs, counts = ctx.saved_tensors
    dy = dy.to(a.dtype)
    da = db = None
    if ctx.needs_input_grad[0]:
        da = _run(dy, b.mT, offs, counts, a.dtype)
    if ctx.needs_input_grad[1]:
        if counts is not None:
            valid = (torch.arange(a.shape[1], device=a.device) < counts[:, None])[..., None]
            a, dy = a.where(valid, 0), dy.where(valid, 0)
        db = _run(a.mT, dy, offs, None, b.dtype)
    return da, db, None, None, None


torch.library.register_autograd(_run, _backward, setup_context=_save, lib=_ops.library)


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    *,
    counts: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """
    A matrix product for each group, in the forms of torch._grouped_mm and in any layout.

    With `counts`, only the first counts[g] rows of each a[g] are computed: the rest are zero, or in
    `out` stay as they were. `out_dtype` is a's or torch.float32. `accumulate` adds to a float32
    `out`. A call with `out` has no gradients. Where no override serves, ovd's reference does.
    """
    _ops.refuse_tangents("grouped_gemm", a, b)
    if out is None:
        if accumulate:
            raise ValueError("ovd: grouped_gemm: accumulate needs `out`")
        result: Tensor = _run(a, b, offs, counts, out_dtype or a.dtype)
        return result
    if out_dtype not in (None, out.dtype):
        raise ValueError(f"ovd: grouped_gemm: out is {out.dtype}, and out_dtype is {out_dtype}")
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or out.requires_grad):
        raise ValueError("ovd: grouped_gemm: a tensor requires grad, and `out` supports none")
    _run_into(out, a, b, offs, counts, accumulate)
    return out
