"""Each function is a loop in f64, and writes junk wherever DeepGEMM's result is unspecified."""

import torch

JUNK = 777


def get_mk_alignment_for_contiguous_layout():
    return 128


def _values(operand, rows_per_scale=1):
    if isinstance(operand, torch.Tensor):
        return operand.double()
    values, scales = operand
    scales = scales.repeat_interleave(128, -1).repeat_interleave(rows_per_scale, -2)
    return values.double() * scales[..., : values.shape[-2], : values.shape[-1]]


def _contiguous(a, b, d, layout):
    d.fill_(JUNK)
    for group, weight in enumerate(b):
        d[layout == group] = (a[layout == group] @ weight.T).to(d.dtype)


def m_grouped_bf16_gemm_nn_contiguous(a, b, d, grouped_layout, compiled_dims="", psum=False):
    """f(a: T, b: T, d: T, grouped_layout: T, compiled_dims: str, psum: bool) -> None"""
    _contiguous(_values(a), _values(b).mT, d, grouped_layout)


def m_grouped_fp8_gemm_nt_contiguous(a, b, d, grouped_layout, recipe=None):
    """f(a: T, b: T, d: T, grouped_layout: T, recipe: tuple) -> None"""
    _contiguous(_values(a), _values(b, 128), d, grouped_layout)


def m_grouped_fp8_gemm_nt_masked(a, b, d, masked_m, expected_m):
    """f(a: T, b: T, d: T, masked_m: T, expected_m: int) -> None"""
    d.copy_(_values(a) @ _values(b, 128).mT)
    for rows, count in zip(d, masked_m, strict=True):
        rows[count:] = JUNK


def k_grouped_bf16_gemm_tn_contiguous(a, b, d, ks, ks_tensor, c=None):
    """f(a: T, b: T, d: T, ks: list, ks_tensor: T, c: T) -> None"""
    for group, (left, right) in enumerate(zip(a.split(ks), b.split(ks), strict=True)):
        d[group] = c[group] + left.double().T @ right.double()


def k_grouped_fp8_gemm_nt_contiguous(a, b, d, ks, ks_tensor, c=None):
    """f(a: T, b: T, d: T, ks: list, ks_tensor: T, c: T) -> None"""

    def groups(values, scales):
        parts = values.split([k * len(scales) for k in ks])
        matrices = [part.view(len(scales), k) for part, k in zip(parts, ks, strict=True)]
        return map(_values, zip(matrices, scales.split([k // 128 for k in ks], 1), strict=True))

    for group, (left, right) in enumerate(zip(groups(*a), groups(*b), strict=True)):
        d[group] = c[group] + left @ right.T


def tf32_hc_prenorm_gemm(a, b, d, sqr_sum, num_splits=None):
    """f(a: T, b: T, d: T, sqr_sum: T, num_splits: int) -> None"""
    if not num_splits:
        d, sqr_sum = d[None], sqr_sum[None]
    for split in range(len(d)):
        left, right = (each[:, split :: len(d)].double() for each in (a, b))
        d[split], sqr_sum[split] = left @ right.T, left.square().sum(-1)
