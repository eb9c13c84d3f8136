"""
The RMSNorm family as ovd and other libraries compute it. For each pass, a contender is a function
of that pass's inputs, which returns its outputs.
"""

import importlib.util

import torch
import torch.nn.functional as F

import ovd.torch

EPS = 1e-6


def forward(x, weight):
    return (F.rms_norm(x, weight.shape, weight, EPS),)


def residual(x, weight, added):
    h = x + added
    return F.rms_norm(h, weight.shape, weight, EPS), h


def backward(x, weight, dy, rstd):
    u, g = x * rstd, dy * weight.to(rstd.dtype)
    dx = rstd * (g - u * (g * u).mean(-1, keepdim=True))
    return dx.to(x.dtype), (dy * u).sum(0).to(weight.dtype)


FORMULAS = {"forward": forward, "residual": residual, "backward": backward}


def ours(name):
    return {
        "forward": lambda x, weight: (ovd.torch.rms_norm(x, weight, EPS),),
        "residual": lambda x, weight, added: ovd.torch.rms_norm(x, weight, EPS, residual=added),
        "backward": lambda x, weight, dy, rstd: torch.ops.ovd.rms_norm_backward(
            dy, x, rstd, weight, None, 0.0, True, weight.dtype, None
        )[:2],
    }[name]


def aten(name):
    if name != "backward":
        return FORMULAS[name]
    return lambda x, weight, dy, rstd: torch.ops.aten._fused_rms_norm_backward(
        dy, x, weight.shape, rstd, weight, [True, True]
    )


def compiled(name):
    """Compiled for the one shape that it is about to see."""
    torch.compiler.reset()
    return torch.compile(FORMULAS[name], dynamic=False, fullgraph=True)


def liger(name):
    if not importlib.util.find_spec("liger_kernel"):
        return None
    from liger_kernel.ops import fused_add_rms_norm, rms_norm, utils

    def normalise(x, weight):
        return rms_norm.rms_norm_forward(x, weight, EPS, 0.0, "llama", None)[:1]

    def add_and_normalise(x, weight, added):
        fused = fused_add_rms_norm.fused_add_rms_norm_forward
        return fused(x, added, weight, EPS, 0.0, "llama")[:2]

    def differentiate(x, weight, dy, rstd):
        llama, in_place = 0, False
        settings = utils.calculate_settings(len(weight))
        return rms_norm.rms_norm_backward(
            dy, x, weight, rstd.view(-1), 0.0, llama, *settings, in_place, None
        )

    return {"forward": normalise, "residual": add_and_normalise, "backward": differentiate}[name]


CONTENDERS = {"aten": aten, "torch.compile": compiled, "Liger": liger, "ovd": ours}
