"""
A grouped GEMM as ovd and other libraries compute it. Given a case, a contender returns a function
of what the case draws, which returns the result, or else a word for why it cannot.
"""

import functools
import importlib.util

import torch
from grouped_gemm_cases import ROUNDING

import ovd.torch


def ours(case):
    groups = {"counts": case.counts} if case.form == "masked" else {"offs": case.offs}

    def multiply(a, b, out, scale_a=None, scale_b=None):
        return ovd.torch.grouped_gemm(
            a,
            b,
            **groups,
            scale_a=scale_a,
            scale_b=scale_b,
            out=out if case.form == "masked" or case.accumulate else None,
            accumulate=case.accumulate,
        )

    return multiply


def aten(case):
    """It has no masked form, so it gets the same rows packed beforehand."""
    if case.accumulate or case.scaling == "block" or (case.scaling and case.b_row):
        return "no such mode"
    rows = functools.cache(case.packed) if case.form == "masked" else lambda a: a
    if not case.scaling:
        return lambda a, b, _: torch._grouped_mm(rows(a), b, case.offs)
    if case.form == "k" and any(size % 16 for size in case.sizes):
        return "needs padding"
    return lambda a, b, _, scale_a, scale_b: torch._scaled_grouped_mm(
        rows(a),
        b,
        rows(scale_a),
        scale_b,
        case.offs,
        out_dtype=case.dtype,
        use_fast_accum=case.fast,
    )


def deep_gemm(case):
    if not importlib.util.find_spec("deep_gemm"):
        return "absent"
    if case.dtype != torch.bfloat16 or case.form not in ("m", "k", "masked"):
        return "no such mode"
    if case.scaling == "row" or (case.scaling and case.b_row):
        return "no such mode"
    if case.form == "k" and not case.accumulate:
        return "no such mode"
    if case.form != "masked" and any(size % ROUNDING for size in case.sizes):
        return "needs padding"
    import deep_gemm as library

    # Its calls may then overlap, which is its best case.
    library.set_pdl(True)
    owners = torch.arange(len(case.sizes), device="cuda").repeat_interleave(case.counts).int()

    def multiply(a, b, out):
        if case.form == "m":
            out = torch.empty_like(out)
            library.m_grouped_bf16_gemm_nt_contiguous(a, b.mT, out, owners)
        elif case.form == "masked":
            library.m_grouped_bf16_gemm_nt_masked(a, b.mT, out, case.counts, case.mean)
        else:
            library.k_grouped_bf16_gemm_tn_contiguous(a.T, b, out, case.sizes, case.counts, out)
        return out

    @functools.cache
    def by_group(matrix):
        """It takes each group's terms as a matrix of their own, which is made beforehand."""
        return torch.cat([part.flatten() for part in matrix.split(case.sizes, dim=1)])

    transposed = functools.cache(torch.t)

    def multiply_fp8(a, b, out, scale_a, scale_b):
        if case.form == "k":
            left, right = (by_group(a), scale_a), (by_group(transposed(b)), scale_b.T)
            library.k_grouped_fp8_gemm_nt_contiguous(left, right, out, case.sizes, case.counts, out)
            return out
        left, right = (a, scale_a), (b.mT, scale_b.mT)
        if case.form == "m":
            out = torch.empty_like(out)
            library.m_grouped_fp8_gemm_nt_contiguous(left, right, out, owners)
        else:
            library.m_grouped_fp8_gemm_nt_masked(left, right, out, case.counts, case.mean)
        return out

    return multiply_fp8 if case.scaling else multiply


CONTENDERS = {"aten": aten, "DeepGEMM": deep_gemm, "ovd": ours}
