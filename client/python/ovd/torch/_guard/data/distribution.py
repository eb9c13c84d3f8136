"""Learns from a tensor's live values how to generate others that are just as valid."""

import re
from dataclasses import dataclass

import torch

from ovd.torch._guard.calls.layout import Layout
from ovd.torch._guard.data.values import sample

_GENERATED_DTYPES = (
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
)
# A constant is usually a weight that has not been trained yet, and noise in its place finds more.
# But with one of these names it shows a rule: an accumulator starts at 0, a mask hides nothing.
_MEANINGFUL_CONSTANT = re.compile(
    r"(?<![a-z])(out|output|result|dst|acc|accum|workspace|mask|cos|sin|freqs)(?![a-z])"
)
# Magnitudes outside this range come from uninitialised memory.
_LEAST_SCALE, _MOST_SCALE = 1e-20, 1e15
# With fewer elements, a pattern may be chance.
_PATTERN_ELEMENTS = 4


@dataclass(frozen=True)
class Distribution:
    """Normal values cut to a range, or if `deviation` is 0, values spread evenly over it."""

    low: float
    high: float
    mean: float = 0.0
    deviation: float = 0.0

    @property
    def scale(self) -> float:
        return self.deviation + abs(self.mean) if self.deviation else abs(self.low + self.high) / 2

    def with_both_signs(self) -> "Distribution | None":
        """None if it has them already."""
        reach = max(-self.low, self.high)
        return None if self.deviation else Distribution(-reach, reach)

    def draw(self, count: int, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
        exact = torch.float64 if dtype == torch.float64 else torch.float32
        values = torch.empty(count, dtype=exact, device=generator.device)
        if self.deviation:
            values.normal_(self.mean, self.deviation, generator=generator)
            # Right kernels disagree about the gradient of relu or abs at 0.
            values.masked_fill_(values == 0, self.deviation).clamp_(self.low, self.high)
        else:
            values.uniform_(self.low, self.high, generator=generator)
        return values.to(dtype)


def _is_one(values: torch.Tensor) -> bool:
    return bool(((values - 1).abs() < 0.01).all())


def _is_masked(rows: torch.Tensor) -> torch.Tensor:
    """Masks use minus infinity, or any number that is far below the rest."""
    return rows < -1000 * max(rows.nan_to_num().max().abs().item(), 1.0)


def _has_matrix_structure(whole: torch.Tensor, rows: torch.Tensor) -> bool:
    """Probabilities or their logarithms, unit vectors, and triangular or symmetric matrices."""
    if rows.shape[-1] > 1 and (
        (rows.min() >= 0 and _is_one(rows.sum(-1)))
        or (rows.max() <= 0 and _is_one(rows.exp().sum(-1)))
        or _is_one(rows.square().sum(-1))
    ):
        return True
    if whole.dim() < 2 or whole.shape[-1] != whole.shape[-2] or whole.shape[-1] < 2:
        return False
    corner = whole[(0,) * (whole.dim() - 2)][:64, :64].double()
    return not corner.triu(1).any() or not corner.tril(-1).any() or torch.equal(corner, corner.T)


def _is_table(rows: torch.Tensor) -> bool:
    """Rotary tables, which have each angle twice; masks; indices; scales that are powers of two;
    and sorted boundaries."""
    half = rows.shape[-1] // 2
    if torch.equal(rows[..., :half], rows[..., half:]):
        return True
    if torch.equal(rows[..., ::2], rows[..., 1::2]):
        return True
    if ((rows == rows.min()) | (rows == rows.max())).all() or _is_masked(rows).any():
        return True
    if rows.min() >= -1 and torch.equal(rows, rows.round()):
        return True
    if (torch.frexp(rows).mantissa == 0.5).all():
        return True
    return rows.shape[-1] >= 2 * _PATTERN_ELEMENTS and bool((rows.diff() >= 0).all())


def learn(name: str, layout: Layout, live: torch.Tensor, is_main: bool) -> Distribution | None:
    """Returns None if only the live values are known to be valid."""
    if layout.dtype not in _GENERATED_DTYPES or not live.numel():
        return None
    rows = sample(live if live.dim() else live[None]).double()
    first = float(rows.flatten()[0])
    if (rows == first).all():
        is_count = live.numel() == 1 and first != 1 and first.is_integer()
        if not is_main and (is_count or _MEANINGFUL_CONSTANT.search(name.lower())):
            return None
    elif rows.numel() >= _PATTERN_ELEMENTS and (
        _has_matrix_structure(live, rows) or (not is_main and _is_table(rows))
    ):
        return None

    largest = torch.finfo(layout.dtype).max
    usable = rows[(rows.abs() < _MOST_SCALE) & ~_is_masked(rows)]
    if not usable.numel() or usable.abs().max() < _LEAST_SCALE:
        return Distribution(-largest, largest, 0.0, 1.0)
    low, high, mean = usable.min().item(), usable.max().item(), usable.mean().item()
    if low == high:
        return Distribution(min(low, low / 2), max(low, low / 2))
    # Values of one sign may be bound for a logarithm or a root, so they keep within their range.
    if low >= 0:
        return Distribution(low, min(high, 2 * mean - low))
    if high <= 0:
        return Distribution(max(low, 2 * mean - high), high)
    # So may values within 1 of 0, for an inverse sine.
    bound = max(-low, high) if max(-low, high) <= 1 else largest
    return Distribution(-bound, bound, mean, usable.std().item())
