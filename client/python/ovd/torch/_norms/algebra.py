"""
The values that an RMS norm computes on its way, and the ops that lead from one to the next. Any
other op is refused. So a match holds for every input, which no comparison of numbers could show.
"""

import math
from dataclasses import dataclass, replace

import torch

from ovd.torch._norms.plan import F32, Operand, Step
from ovd.torch._norms.refusal import NO_FORMULA, ROUNDING, Refusal


@dataclass(frozen=True)
class Input:
    """x, perhaps widened."""


@dataclass(frozen=True)
class Squares:
    """x * x, in f32."""


@dataclass(frozen=True)
class Statistic:
    """(scale * mean(x * x) + eps) ** power for each row, in f32."""

    scale: float
    eps: float = 0.0
    power: float = 1.0


@dataclass(frozen=True)
class Weighted:
    """A weight times either x or the inverse of its root mean square, in f32."""

    factor: Input | Statistic
    weight: Operand


@dataclass(frozen=True)
class Normalised:
    """x over its root mean square, in f32, and then some steps."""

    eps: float
    steps: tuple[Step, ...] = ()

    def then(self, *steps: Step) -> "Normalised":
        return Normalised(self.eps, self.steps + steps)


Term = Input | Squares | Statistic | Weighted | Normalised | Operand | float


def _in_f32(term: Term, dtype: torch.dtype) -> Term:
    if dtype != F32:
        raise Refusal(ROUNDING)
    return term


def _then(operand: Operand, step: Step, dtype: torch.dtype) -> Operand:
    return operand._replace(steps=(*operand.steps, step), dtype=dtype)


def _eps(inverse_root: Statistic) -> float:
    if inverse_root.power != -0.5 or not math.isclose(inverse_root.scale, 1, rel_tol=1e-9):
        raise Refusal(NO_FORMULA)
    return inverse_root.eps


def cast(term: Term, old: torch.dtype, new: torch.dtype) -> Term:
    if isinstance(term, Normalised):
        return term.then(Step("to", new))
    if old == new:
        return term
    if isinstance(term, Operand):
        return _then(term, Step("to", new), new)
    return _in_f32(term, new)


def power(term: Term, exponent: Term, dtype: torch.dtype) -> Term:
    match term, exponent:
        case Input(), 2:
            return _in_f32(Squares(), dtype)
        case Statistic(power=old), float(new) if old * new in (0.5, -0.5):
            return replace(term, power=old * new)
    raise Refusal(NO_FORMULA)


def _multiply(a: Term, b: Term, dtype: torch.dtype) -> Term | None:
    match a, b:
        case Input(), Input():
            return _in_f32(Squares(), dtype)
        case Input(), Statistic():
            return _in_f32(Normalised(_eps(b)), dtype)
        case Input() | Statistic(), Operand() if b.shape:
            return _in_f32(Weighted(a, b), dtype)
        case Weighted(), Input() | Statistic():
            product = multiply(a.factor, b, dtype)
            return product.then(Step("mul", a.weight)) if isinstance(product, Normalised) else None
        case Normalised(), Operand() | float():
            return a.then(Step("mul", b))
        case Operand(), float():
            return _then(a, Step("mul", b), dtype)
        case Statistic(), float(factor) if factor > 0:
            inner = factor ** (1 / a.power)
            return Statistic(a.scale * inner, a.eps * inner, a.power)
    return None


def multiply(a: Term, b: Term, dtype: torch.dtype) -> Term:
    if product := _multiply(a, b, dtype) or _multiply(b, a, dtype):
        return product
    raise Refusal(NO_FORMULA)


def divide(a: Term, b: Term, dtype: torch.dtype) -> Term:
    if isinstance(b, Statistic):
        return multiply(a, power(b, -1.0, dtype), dtype)
    if isinstance(a, Statistic) and isinstance(b, float):
        return multiply(a, 1 / b, dtype)
    raise Refusal(NO_FORMULA)


def add(a: Term, b: Term, dtype: torch.dtype) -> Term:
    for first, second in ((a, b), (b, a)):
        match first, second:
            case Statistic(power=1), float(eps):
                return replace(first, eps=first.eps + eps)
            case Normalised(), Operand() | float():
                return first.then(Step("add", second))
            case Operand(), float():
                return _then(first, Step("add", second), dtype)
    raise Refusal(NO_FORMULA)
