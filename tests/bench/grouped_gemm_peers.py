"""
A grouped GEMM as ovd and other libraries compute it. Given a case, a contender returns a function
of (a, b, out) that returns the result, or else a word for why it cannot.
"""

import importlib.util

import torch
from grouped_gemm_cases import ROUNDING

import ovd.torch


def ours(case):
    if case.form == "masked":
        return lambda a, b, out: ovd.torch.grouped_gemm(a, b, counts=case.counts, out=out)
    if case.accumulate:
        return lambda a, b, out: ovd.torch.grouped_gemm(a, b, case.offs, out=out, accumulate=True)
    return lambda a, b, _: ovd.torch.grouped_gemm(a, b, case.offs)


def aten(case):
    """It has no masked form, so it gets the same rows packed beforehand."""
    if case.accumulate:
        return "no such mode"
    if case.form != "masked":
        return lambda a, b, _: torch._grouped_mm(a, b, case.offs)
    packed = {}

    def multiply(a, b, _):
        if a not in packed:
            packed[a] = case.packed(a)
        return torch._grouped_mm(packed[a], b, case.offs)

    return multiply


def deep_gemm(case):
    if not importlib.util.find_spec("deep_gemm"):
        return "absent"
    if case.dtype != torch.bfloat16 or case.form not in ("m", "k", "masked"):
        return "no such mode"
    if case.form == "k" and not case.accumulate:
        return "no such mode"
    if case.form != "masked" and any(size % ROUNDING for size in case.sizes):
        return "needs padding"
    import deep_gemm as library

    # ovd's kernel starts early too.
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

    return multiply


CONTENDERS = {"aten": aten, "DeepGEMM": deep_gemm, "ovd": ours}
