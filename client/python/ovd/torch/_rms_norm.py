"""rms_norm as a PyTorch function, and the ops behind it."""

from typing import Any, overload

import torch
from torch import Tensor

from ovd.torch import _ops

INPUTS = "Tensor x, Tensor? weight, float eps, float weight_offset, bool round_before_weight"


def fake(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    rstd = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=options[4]), rstd


_run = _ops.direct(
    _ops.define(
        "rms_norm",
        f"({INPUTS}, ScalarType out_dtype, Tensor? bias=None) -> (Tensor, Tensor)",
        fake,
        has_gradients=True,
    )
)
_add_and_run = _ops.direct(
    _ops.define(
        "add_rms_norm",
        f"({INPUTS}, ScalarType out_dtype, Tensor? bias, Tensor residual)"
        " -> (Tensor, Tensor, Tensor)",
        lambda x, *options: (*fake(x, *options), x.new_empty(x.shape)),
        has_gradients=True,
    )
)
_run_in_place = _ops.direct(
    _ops.define(
        "rms_norm_in_place",
        f"({INPUTS.replace('Tensor x', 'Tensor(a!) x')}, Tensor? bias, Tensor(b!)? residual) -> ()",
        lambda *_: None,
    )
)


def _fake_backward(dy: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    dx, *dtypes = rest[-3:]
    sums = (None if dtype is None else x.new_empty(x.shape[-1:], dtype=dtype) for dtype in dtypes)
    return x.new_empty(x.shape) if dx else None, *sums


_ops.define(
    "rms_norm_backward",
    "(Tensor dy, Tensor x, Tensor rstd, Tensor? weight, Tensor? dresidual, float weight_offset, "
    "bool dx, ScalarType? dweight, ScalarType? dbias) -> (Tensor, Tensor, Tensor)",
    _fake_backward,
)


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _refuse_leaf(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and (tensor.is_leaf or _base(tensor).is_leaf):
        raise RuntimeError(
            f"ovd: rms_norm: '{name}' is a leaf that requires grad, or a view of one, so it cannot "
            "be changed in place"
        )


def _overwrite(
    x: Tensor, options: tuple[Any, ...], bias: Tensor | None, residual: Tensor | None
) -> None:
    if residual is x:
        raise ValueError("ovd: rms_norm: in place, 'x' and 'residual' must be two tensors")
    if not torch.is_grad_enabled() or not any(
        each is not None and each.requires_grad for each in (x, options[0], bias, residual)
    ):
        _run_in_place(x, *options, bias, residual)
        return
    # The backward pass needs the tensor that was normalised. That is x, which is about to be
    # overwritten, or the sum, which the next layer overwrites. So it gets a copy, as with PyTorch's
    # own in-place ops.
    _refuse_leaf("x", x)
    if residual is None:
        x.copy_(_run(x.clone(), *options, x.dtype, bias)[0])
        return
    _refuse_leaf("residual", residual)
    if _base(residual) is _base(x):
        raise ValueError(
            "ovd: rms_norm: in place while autograd records, 'x' and 'residual' must not be views "
            "of one tensor"
        )
    y, _, residual_out = _add_and_run(x, *options, x.dtype, bias, residual)
    residual.copy_(residual_out)
    x.copy_(y)


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    bias: Tensor | None = ...,
    residual: None = ...,
    weight_offset: float = ...,
    round_before_weight: bool = ...,
    out_dtype: torch.dtype | None = ...,
    inplace: bool = ...,
) -> Tensor: ...


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    bias: Tensor | None = ...,
    residual: Tensor,
    weight_offset: float = ...,
    round_before_weight: bool = ...,
    out_dtype: torch.dtype | None = ...,
    inplace: bool = ...,
) -> tuple[Tensor, Tensor]: ...


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    inplace: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """
    y = h * rsqrt(mean(h * h) + eps) * (weight + weight_offset) + bias, over the last dimension.

    h is x. With a `residual` it is x + residual, and the result is (y, h). `round_before_weight`
    rounds to x's dtype before the weight is applied. `out_dtype` is x's or torch.float32. `inplace`
    writes y over x, and h over `residual`. Where no override serves, PyTorch does if it has such an
    op, and otherwise ovd's reference.
    """
    _ops.refuse_tangents("rms_norm", x, weight, bias, residual)
    options = (weight, eps, weight_offset, round_before_weight)
    y: Tensor
    if inplace:
        if out_dtype not in (None, x.dtype):
            raise ValueError(
                f"ovd: rms_norm: in place, out_dtype must be x's, {x.dtype}, and not {out_dtype}"
            )
        _overwrite(x, options, bias, residual)
        y = x
    elif residual is None:
        y = _run(x, *options, out_dtype or x.dtype, bias)[0]
    else:
        # Under autocast, a layer's output has a narrower dtype than the residual.
        if residual.dtype != x.dtype and torch.is_autocast_enabled(x.device.type):
            dtype = torch.promote_types(x.dtype, residual.dtype)
            x, residual = x.to(dtype), residual.to(dtype)
        y, _, residual = _add_and_run(x, *options, out_dtype or x.dtype, bias, residual)
    return y if residual is None else (y, residual)
