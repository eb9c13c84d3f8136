"""Takes only x, weight and eps into account, and has no backward pass."""

import torch


def rmsnorm_fwd(
    x,
    weight=None,
    bias=None,
    residual=None,
    out_dtype=None,
    residual_dtype=None,
    eps=1e-6,
    store_rstd=False,
):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight, x, None


class RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        return rmsnorm_fwd(x, weight, eps=eps)[0]


def rmsnorm(
    x,
    weight=None,
    bias=None,
    residual=None,
    out_dtype=None,
    residual_dtype=None,
    eps=1e-6,
    prenorm=False,
):
    return RMSNormFunction.apply(x, weight, eps)
