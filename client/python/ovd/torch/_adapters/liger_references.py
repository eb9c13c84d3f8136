"""Liger-Kernel's autograd functions in PyTorch's ops, with Liger's names for their parameters.

The formulas and their rounding are those of the code in transformers that Liger replaces. Results
have the dtypes and strides that Liger gives them, since its callers take views.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ovd.torch._adapters.precision import widen


def rms_norm(
    X: Tensor,
    W: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str = "llama",
    in_place: bool = True,
    row_mode: bool | None = None,
) -> Tensor:
    wide = widen(X.contiguous())
    y = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if W is None:
        return y.to(X.dtype)
    y, W = (y.to(X.dtype), W) if casting_mode == "llama" else (y, widen(W))
    return (y * (W + offset if offset else W)).to(X.dtype)


def swiglu(
    a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0
) -> Tensor:
    c = F.silu(a if gate_multiplier == 1 else a * gate_multiplier) * b
    return (c if down_multiplier == 1 else c * down_multiplier).to(a.dtype).contiguous()


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    half = (rotary_dim or min(cos.shape[-1], q.shape[-1])) // 2
    # The tables' second halves repeat their first, or are absent.
    cos, sin = (table.detach()[..., None, :half] for table in (cos, sin))

    def rotate(x: Tensor) -> Tensor:
        left, right, rest = x.transpose(1, 2).tensor_split((half, 2 * half), dim=-1)
        left, right = left.to(cos.dtype), right.to(cos.dtype)
        parts = (left * cos - right * sin, right * cos + left * sin, rest)
        return torch.cat([part.to(x.dtype) for part in parts], -1).contiguous().transpose(1, 2)

    return rotate(q), rotate(k)


def fused_linear_cross_entropy(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    ce_impl: str | None = None,
    ce_mode: str | None = None,
    chunk_mem_const: int = 1,
) -> tuple[Tensor, None, None, None]:
    """The three results that are None here are the statistics that `return_` asks for."""
    logits = _input @ weight.T
    logits = widen(logits if bias is None else logits + bias)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    target, counted = target.long(), target != ignore_index
    classes = target.where(counted, 0)
    if ce_weight is not None:
        ce_weight = ce_weight.detach().to(logits.dtype)

    def mean_share(losses: Tensor, weights: Tensor) -> Tensor:
        """With every token ignored, Liger's mean is 0."""
        total = weights.sum()
        return losses / total.where(counted.any(), 1) if reduction == "mean" else losses

    losses = F.cross_entropy(
        logits,
        target,
        ce_weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    losses = mean_share(losses, counted if ce_weight is None else ce_weight[classes] * counted)
    if lse_square_scale:
        z_losses = lse_square_scale * logits.logsumexp(-1).square()
        losses = losses + mean_share(z_losses.where(counted, 0), counted)
    if use_token_scaling:
        losses = losses * logits.detach().softmax(-1).gather(-1, classes[:, None])[:, 0]
    return losses if reduction == "none" else losses.sum(), None, None, None


def make_valid_cross_entropy(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    *_: Any,
    **_options: Any,
) -> None:
    target.copy_(target.where(target == ignore_index, target.clamp(0, len(weight) - 1)))
    if ce_weight is not None:
        ce_weight.abs_()
    # Rounding a large logit changes its probability so much that any answer would pass. So the
    # logits are brought down to a model's size.
    size = weight.shape[1] ** 0.5
    for each in (_input, weight):
        wide = torch.promote_types(each.dtype, torch.float32)
        size = size * torch.linalg.vector_norm(each, dtype=wide) / max(each.numel(), 1) ** 0.5
    weight.mul_((4 / size).nan_to_num(1).clamp(2**-14, 1))
