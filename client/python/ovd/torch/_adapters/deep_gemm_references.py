"""DeepGEMM's calls in ovd's ops, with what makes their inputs valid and their outputs comparable.

An FP8 operand is a pair of values and scales. A trial may widen any tensor, which loses nothing, so
operands are narrowed again, and only the result is computed in more bits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ovd.torch._grouped_gemm import grouped_gemm
from ovd.torch._prenorm_gemm import prenorm_gemm

Operand = Tensor | Sequence[Tensor]

# The terms that share a scale, and the multiple at which DeepGEMM's groups start.
BLOCK = 128


def _split(operand: Operand) -> tuple[Tensor, Tensor | None]:
    if isinstance(operand, Tensor):
        return operand.detach().bfloat16(), None
    return operand[0].detach().to(torch.float8_e4m3fn), operand[1].detach().float()


def _transposed(operand: Operand) -> Operand:
    return operand.mT if isinstance(operand, Tensor) else [each.mT for each in operand]


def _multiply(a: Operand, b: Operand, d: Tensor, **options: Any) -> None:
    (a, scale_a), (b, scale_b), d = _split(a), _split(b), d.detach()
    out = d.float() if d.dtype == torch.float64 else d
    grouped_gemm(a, b, scale_a=scale_a, scale_b=scale_b, out=out, **options)
    if out is not d:
        d.copy_(out)


def _make_scales_valid(*operands: Operand) -> None:
    for operand in operands:
        if not isinstance(operand, Tensor):
            scales = operand[1].abs_()
            # Later GPUs take only powers of two.
            if scales.is_cuda and torch.cuda.get_device_capability(scales.device)[0] > 9:
                scales.copy_(scales.clamp(2**-100, 2**100).log2().round().exp2())


def m_grouped_nn(a: Operand, b: Operand, d: Tensor, grouped_layout: Tensor, **_: Any) -> None:
    """`grouped_layout` has each row's group, in any order, or -1 for padding, which gets zeros."""
    # DeepGEMM reads past the end of any other layout, so a trial must not give it one.
    if len(grouped_layout) % BLOCK:
        raise ValueError(f"{len(grouped_layout)} rows are not a multiple of {BLOCK}")
    groups = len(b if isinstance(b, Tensor) else b[0])
    owners, order = grouped_layout.where(grouped_layout >= 0, groups).sort(stable=True)
    ends = torch.arange(1, groups + 1, dtype=owners.dtype, device=owners.device)
    offs = torch.searchsorted(owners, ends, out_int32=True)
    in_order = torch.empty_like(d)
    _multiply(
        a[order] if isinstance(a, Tensor) else [each[order] for each in a], b, in_order, offs=offs
    )
    d.detach().index_copy_(0, order, in_order)


def m_grouped_nt(a: Operand, b: Operand, d: Tensor, grouped_layout: Tensor, **_: Any) -> None:
    m_grouped_nn(a, _transposed(b), d, grouped_layout)


def make_valid_m_grouped(
    a: Operand, b: Operand, d: Tensor, grouped_layout: Tensor, **_: Any
) -> None:
    """Gives each block of rows one group, with any padding at its end."""
    rows = torch.arange(len(grouped_layout), device=grouped_layout.device)
    starts = rows // BLOCK * BLOCK
    is_padding = rows.where(grouped_layout < 0, -1).cummax(0).values >= starts
    grouped_layout.copy_(grouped_layout[starts].masked_fill(is_padding, -1))
    _make_scales_valid(a, b)


def clear_padding(a: Operand, b: Operand, d: Tensor, grouped_layout: Tensor, **_: Any) -> None:
    d.masked_fill_(grouped_layout[:, None] < 0, 0)


def masked(a: Operand, b: Operand, d: Tensor, masked_m: Tensor, expected_m: int, **_: Any) -> None:
    _multiply(a, _transposed(b), d, counts=masked_m)


def make_valid_masked(
    a: Operand, b: Operand, d: Tensor, masked_m: Tensor, expected_m: int, **_: Any
) -> None:
    masked_m.clamp_(0, d.shape[1])
    _make_scales_valid(a, b)


def clear_past_masks(
    a: Operand, b: Operand, d: Tensor, masked_m: Tensor, expected_m: int, **_: Any
) -> None:
    rows = torch.arange(d.shape[1], device=d.device)
    d.masked_fill_((rows >= masked_m[:, None])[..., None], 0)


def k_grouped_tn(a: Operand, b: Operand, d: Tensor, ks_tensor: Tensor, c: Tensor, **_: Any) -> None:
    """The operands are [blocks, BLOCK, M] and [blocks, BLOCK, N], with scales [blocks, M or N]."""
    a, b = (
        x.flatten(0, 1) if isinstance(x, Tensor) else (x[0].flatten(0, 1), x[1]) for x in (a, b)
    )
    _accumulate(_transposed(a), b, d, ks_tensor, c)


def _side_by_side(values: Tensor, ks_tensor: Tensor) -> Tensor:
    """The matrix [rows, K] whose groups, each [rows, k], lie one after another in `values`."""
    blocks, _, rows = values.shape
    sizes = ks_tensor.long() // BLOCK
    ends, block = sizes.cumsum(0), torch.arange(blocks, device=values.device)
    group = torch.searchsorted(ends, block, right=True).clamp(max=len(sizes) - 1)
    start, row = (ends - sizes)[group], torch.arange(rows, device=values.device)[:, None]
    return values.reshape(-1, BLOCK)[start * rows + row * sizes[group] + block - start].flatten(1)


def k_grouped_nt(a: Operand, b: Operand, d: Tensor, ks_tensor: Tensor, c: Tensor, **_: Any) -> None:
    """As k_grouped_tn, but the values are stored as a matrix [M or N, k] for each group."""
    left = _side_by_side(a[0], ks_tensor), a[1].mT
    _accumulate(left, (_side_by_side(b[0], ks_tensor).mT, b[1]), d, ks_tensor, c)


def _accumulate(a: Operand, b: Operand, d: Tensor, ks_tensor: Tensor, c: Tensor) -> None:
    d.detach().copy_(c.detach())
    _multiply(a, b, d, offs=ks_tensor.cumsum(0, dtype=torch.int32), accumulate=True)


def make_valid_k_grouped(
    a: Operand, b: Operand, d: Tensor, ks_tensor: Tensor, c: Tensor, **_: Any
) -> None:
    """Stretches the groups to fill the blocks."""
    blocks, ends = len(a if isinstance(a, Tensor) else a[0]), ks_tensor.clamp(min=0).cumsum(0)
    ends = ends * blocks // ends[-1].clamp(min=1)
    ends[-1] = blocks
    ks_tensor.copy_(ends.diff(prepend=ends.new_zeros(1)) * BLOCK)
    _make_scales_valid(a, b)


def prenorm(
    a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None
) -> None:
    """With `num_splits`, callers add up the splits, so the first can hold the whole sum."""
    results = prenorm_gemm(a.detach().bfloat16(), b.detach().float())
    for out, result in zip((d.detach(), sqr_sum.detach()), results, strict=True):
        (out if num_splits is None else out.zero_()[0]).copy_(result)


def add_up_splits(
    a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None
) -> None:
    for out in () if num_splits is None else (d, sqr_sum):
        out[0] = out.sum(0)
        out[1:] = 0
