"""What a norm module computes, as one call of ovd's op and the PyTorch ops around it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

F32 = torch.float32
DTYPES = (F32, torch.bfloat16, torch.float16)


class Step(NamedTuple):
    """A Tensor method, which is `to`, `mul` or `add`, and its argument."""

    method: str
    operand: "torch.dtype | float | Operand"


class Operand(NamedTuple):
    """A tensor that the module holds, after some steps."""

    name: str
    steps: tuple[Step, ...]
    dtype: torch.dtype
    shape: tuple[int, ...]


class Plan(NamedTuple):
    weight: Operand | None
    # The op's eps, weight_offset, round_before_weight and out_dtype.
    options: tuple[float, float, bool, torch.dtype]
    # What the op cannot do with the module's rounding, such as adding a bias.
    tail: tuple[Step, ...]
    # Whether the module's code calls aten's rms_norm, whose result is always contiguous.
    calls_aten: bool


def apply(steps: tuple[Step, ...], value: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
    for method, operand in steps:
        if isinstance(operand, Operand):
            value = getattr(value, method)(apply(operand.steps, tensors[operand.name], tensors))
        else:
            value = getattr(value, method)(operand)
    return value


def _as_weight(operand: Operand, stored: torch.dtype, x: torch.dtype) -> tuple[Operand, float]:
    """Splits off the offset and the widening that the op does itself, in f32."""
    steps, offset = list(operand.steps), 0.0

    def dtype() -> torch.dtype:
        casts = [each.operand for each in steps if isinstance(each.operand, torch.dtype)]
        return casts[-1] if casts else stored

    if steps and steps[-1].method == "add" and dtype() == F32:
        offset = float(steps.pop().operand)  # type: ignore[arg-type]
    if steps and steps[-1] == Step("to", F32):
        steps.pop()
    if dtype() not in (x, F32):
        steps.append(Step("to", F32))
    return operand._replace(steps=tuple(steps), dtype=dtype()), offset


def fuse(
    eps: float, steps: tuple[Step, ...], x: Tensor, tensors: Mapping[str, Tensor], calls_aten: bool
) -> Plan:
    """`steps` follow x's normalisation in f32. The op takes as many of them as it can."""
    rest = list(steps)

    def take(dtype: torch.dtype) -> bool:
        found = False
        while rest and rest[0] == Step("to", dtype):
            found = bool(rest.pop(0))
        return found

    if x.dtype != F32:
        take(F32)
    rounds = take(x.dtype)
    dtype = x.dtype if rounds else F32
    unweighted = Plan(None, (eps, 0.0, False, dtype), tuple(rest), calls_aten)
    if take(F32):
        dtype = F32
    if not rest or rest[0].method != "mul":
        return unweighted
    factor = rest.pop(0).operand
    if not isinstance(factor, Operand) or factor.shape != x.shape[-1:]:
        return unweighted
    dtype = torch.promote_types(dtype, factor.dtype)
    take(dtype)
    if take(x.dtype):
        dtype = x.dtype
    weight, offset = _as_weight(factor, tensors[factor.name].dtype, x.dtype)
    return Plan(weight, (eps, offset, rounds, dtype), tuple(rest), calls_aten)


def evaluate(plan: Plan, x: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
    """The plan's result, from PyTorch's ops."""
    eps, offset, round_before_weight, dtype = plan.options
    y = x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    if round_before_weight:
        y = y.to(x.dtype)
    if plan.weight:
        y = y * (apply(plan.weight.steps, tensors[plan.weight.name], tensors).float() + offset)
    return apply(plan.tail, y.to(dtype), tensors)
