"""
Whether a result is right, to rounding.

An element's error is measured against its magnitude: its own size, or the mean size of its row or
column if that is more, since a small element is often what is left of larger terms. A witness is
another right answer, such as the reference's in the kernel's own precision. Its error shows how
hard the problem is, and widens the bounds.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ovd.torch._guard.data.values import pieces

# A unit is the relative error of one step. For the wide types it is far more than one rounding,
# which leaves room for long sums in any order, and for fast exp and rsqrt.
BF16_UNIT, F16_UNIT, F32_UNIT, F64_UNIT = 2.0**-8, 2.0**-11, 2.0**-16, 2.0**-40
TF32_UNIT = 2.0**-10  # tensor cores truncate both operands

_ELEMENT_UNITS = 5
# A constant or a row's statistic, once rounded, scales many elements alike.
_SCALE_UNITS = 1.6
_WITNESS_MULTIPLE = 4
_MOST_PARTIAL_SUMS = 256
_SUBNORMAL_STEPS = 4
# A few elements may be off by one rounding of the largest, as p - 1 is where p is nearly 1.
_OUTLIER_SHARE, _OUTLIER_SHARE_OF_COLUMN = 0.05, 0.75
# Fewer elements than this say little about their own scale or error.
FEW, _SHORT_ROW = 16, 256
_AUDIT_PIECE = 1 << 21


@dataclass(frozen=True)
class Allowance:
    unit: float
    # The terms that a kernel may have added up one by one, in the precision of `unit`.
    terms: int = 1
    tolerance: float = 0.0
    # An absolute error that any element may have.
    floor: float = 0.0
    # The size of terms that may have cancelled in a few elements, if the result does not show it.
    peak: float = 0.0
    # Whether even an element in a row of small ones may be what is left of the largest.
    may_cancel: bool = False

    @property
    def growth(self) -> float:
        return max(1.0, math.sqrt(min(self.terms, _MOST_PARTIAL_SUMS)) / 2)

    @property
    def relative(self) -> float:
        return _ELEMENT_UNITS * self.unit * self.growth + self.tolerance


@dataclass(frozen=True)
class Mismatch:
    index: tuple[int, ...]
    value: float
    expected: float
    # Set if no element is far off, but together they are too large by this share.
    scale_error: float = 0.0


def unit_of(dtypes: Iterable[torch.dtype]) -> float:
    """The unit of a kernel that handles all of these types, and so may round to the coarsest."""
    by_size = {8: F64_UNIT, 4: F32_UNIT}
    reals = (dtype.to_real() if dtype.is_complex else dtype for dtype in dtypes)
    units = (
        F16_UNIT if dtype == torch.float16 else by_size.get(dtype.itemsize, BF16_UNIT)
        for dtype in reals
        if dtype.is_floating_point
    )
    return max(units, default=F32_UNIT)


def is_rounded(dtype: torch.dtype) -> bool:
    """False for integers, and for the floats that are codes: packed pairs and bare exponents."""
    is_code = dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    return dtype.is_complex or (dtype.is_floating_point and not is_code)


def is_finite(tensor: Tensor) -> Tensor:
    """Whether every element is. It does not wait for the device."""
    if not tensor.numel() or not is_rounded(tensor.dtype):
        return tensor.new_ones((), dtype=torch.bool)
    wide = tensor if tensor.element_size() > 1 else tensor.bfloat16()
    return torch.linalg.vector_norm(wide, math.inf).isfinite()  # type: ignore[no-any-return]


def plain(tensor: Tensor) -> Tensor:
    """A view that arithmetic accepts once it is converted."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    is_code = tensor.is_floating_point() and not is_rounded(tensor.dtype)
    return tensor.view(torch.uint8) if is_code else tensor


def _rows(piece: Tensor, like: torch.dtype) -> Tensor:
    wide = torch.float64 if like == torch.float64 else torch.float32
    columns = piece.shape[-1] if piece.dim() else 1
    return piece.to(wide if like.is_floating_point else torch.int64).reshape(-1, columns)


def _sizes(expected: Tensor, dtype: torch.dtype) -> Tensor:
    """Absolute values, but zero for NaNs and for the extremes that stand for masked elements."""
    sizes = expected.abs()
    return torch.where(sizes < torch.finfo(dtype).max * 0.99, sizes, 0.0)


def largest(tensor: Tensor) -> float:
    """The greatest absolute value, apart from NaNs and masked elements."""
    tensor = plain(tensor)
    if not tensor.is_floating_point():
        return 0.0
    parts = (_rows(piece, tensor.dtype) for (piece,) in pieces(tensor))
    return max((_sizes(part, tensor.dtype).max().item() for part in parts), default=0.0)


class _Piece:
    """Some rows of an expected result, and the measures of error against them."""

    def __init__(self, expected: Tensor, dtype: torch.dtype) -> None:
        self._dtype, self._limits = dtype, torch.finfo(dtype)
        self.expected = self._clamp(expected)
        self.sizes = _sizes(self.expected, dtype)
        scale = torch.maximum(self.sizes.mean(1, keepdim=True), self.sizes.mean(0, keepdim=True))
        self.magnitude = torch.maximum(self.expected.abs(), scale).nan_to_num_()
        self.peak = self.sizes.max()
        # Kernels flush subnormals to zero only in the types with f32's range or more.
        has_subnormals = self._limits.tiny > torch.finfo(torch.float32).tiny
        self.least_step = self._limits.tiny * (self._limits.eps if has_subnormals else 1)

    def _clamp(self, piece: Tensor) -> Tensor:
        """Next to overflow, one right answer is infinite and another is not."""
        return _rows(piece, self._dtype).clamp(-self._limits.max, self._limits.max)

    def error(self, piece: Tensor) -> Tensor:
        """Infinite for a NaN, but zero where a NaN is expected, since that is no evidence."""
        error = (self._clamp(piece) - self.expected).nan_to_num_(math.inf, math.inf, -math.inf)
        return error.masked_fill_(self.expected.isnan(), 0.0)

    def bound(self, relative: float, floor: float, growth: float = 1.0) -> Tensor:
        underflow = self.least_step * (1 if self._dtype.itemsize == 1 else _SUBNORMAL_STEPS)
        last_place = self.sizes * self._limits.eps
        return torch.maximum(self.magnitude * relative, last_place) + (underflow * growth + floor)


class _ScaleError:
    """The least-squares factor between a result and what is expected, less one."""

    def __init__(self) -> None:
        self._energy = self._error = self._witness = self._noise = self._rows = 0.0
        self._underflow = 0.0

    def add(self, piece: _Piece, error: Tensor, witness: Tensor | None, bound: Tensor) -> None:
        peak = piece.peak.item()
        if not 1e-35 < peak < 1e70:  # fourth powers must fit in a double
            return
        ignored = piece.sizes == 0
        share = (piece.expected / peak).masked_fill_(ignored, 0.0)

        def weighted(values: Tensor) -> Tensor:
            return (values / peak).masked_fill_(ignored, 0.0).mul_(share)

        energies = (share * share).sum(1)
        noise = weighted(bound)
        sums = [energies.sum(), weighted(error).sum(), (noise * noise).sum()]
        sums += [(energies * energies).sum(), share.abs().sum()]
        sums.append(sums[0] * 0 if witness is None else weighted(witness).sum())
        energy, errors, noises, rows, sizes, witnesses = torch.stack(sums).tolist()
        self._energy += energy * peak**2
        self._error += errors * peak**2
        self._witness += witnesses * peak**2
        self._noise += noises * peak**4
        self._rows += rows * peak**4
        self._underflow += sizes * peak * piece.least_step

    def beyond(self, allowance: Allowance, has_rows: bool) -> float:
        """The error if it is too large, or else zero."""
        shared = _SCALE_UNITS * math.hypot(self._energy, has_rows * math.sqrt(self._rows))
        bias = max(allowance.unit * shared, (_WITNESS_MULTIPLE - 1) * abs(self._witness))
        limit = math.hypot(bias, math.sqrt(self._noise / 2)) + self._underflow
        limit += allowance.tolerance * self._energy
        return self._error / self._energy if abs(self._error) > limit else 0.0


def _wrong_floats(
    dtype: torch.dtype, parts: tuple[Tensor, ...], allowance: Allowance, scale: _ScaleError
) -> Tensor | None:
    piece = _Piece(parts[1], dtype)
    error = piece.error(parts[0])
    rows, columns = error.shape
    bound = likely = piece.bound(allowance.relative, allowance.floor, allowance.growth)
    witness = None
    if len(parts) > 2:
        witness = piece.error(parts[2])
        failed = witness.isinf() | _rows(parts[2], dtype).isinf().logical_and_(piece.sizes > 0)
        error.masked_fill_(failed, 0.0)
        own = witness.masked_fill_(failed, 0.0).abs()
        shares = (own / piece.magnitude).nan_to_num_(0.0, 0.0).amax(1, keepdim=True)
        usual = shares.max() if columns < _SHORT_ROW else shares.mean()
        likely = torch.maximum(likely, own * _WITNESS_MULTIPLE)
        # One element's error is luck. Its row's worst says more.
        shares = torch.maximum(shares, usual) * _WITNESS_MULTIPLE
        bound = torch.maximum(likely, (shares * piece.magnitude).nan_to_num_(0.0))

    over = error.abs() - bound
    outliers = over > 0
    if count := int(outliers.sum()):
        slack = piece.peak * allowance.unit
        if allowance.peak:
            slack = slack.clamp(min=allowance.peak * allowance.unit)
        wrong = over > (slack if allowance.may_cancel else torch.minimum(slack, bound))
        if wrong.any():
            return wrong
        if count > 2 + _OUTLIER_SHARE * rows * columns:
            return outliers
        wrong = outliers & (outliers.sum(0) > max(_OUTLIER_SHARE_OF_COLUMN * rows, FEW / 2))
        if wrong.any():
            return wrong
    scale.add(piece, error, witness, likely)
    return None


def _wrong_integers(parts: tuple[Tensor, ...], allowance: Allowance) -> Tensor | None:
    result, expected, *witness = (_rows(part, torch.int64) for part in parts)
    bound = expected.abs().double() * allowance.tolerance
    if witness:
        bound += (witness[0] - expected).abs().double() * _WITNESS_MULTIPLE
    wrong = (result - expected).double().abs() > bound
    return wrong if wrong.any() else None


def find_mismatch(
    result: Tensor, expected: Tensor, allowance: Allowance, witness: Tensor | None = None
) -> Mismatch | None:
    """The first wrong element. The tensors have one size, and `expected` may be more precise."""
    tensors = [plain(tensor) for tensor in (result, expected, witness) if tensor is not None]
    dtype = tensors[0].dtype

    def at(offset: int, scale_error: float = 0.0) -> Mismatch:
        index: list[int] = []
        for size in reversed(tensors[0].shape):
            offset, place = divmod(offset, size)
            index.insert(0, place)
        value, wanted = (tensor[tuple(index)].item() for tensor in tensors[:2])
        return Mismatch(tuple(index[: result.dim()]), value, wanted, scale_error)

    scale, start = _ScaleError(), 0
    for parts in pieces(*tensors):
        if dtype.itemsize > 1 and witness is None and torch.equal(parts[0], parts[1]):
            wrong = None
        elif dtype.is_floating_point:
            wrong = _wrong_floats(dtype, parts, allowance, scale)
        else:
            wrong = _wrong_integers(parts, allowance)
        if wrong is not None:
            return at(start + int(wrong.flatten().byte().argmax()))
        start += parts[0].numel()
    scale_error = 0.0 if allowance.peak else scale.beyond(allowance, result.dim() > 1)
    return at(0, scale_error) if scale_error else None


def widen_witness(witness: Tensor, expected: Tensor, other: Tensor, weight: float) -> None:
    """Takes each element of `other` that is further off, with its error scaled by `weight`."""
    tensors = [plain(tensor) for tensor in (witness, expected, other)]
    dtype = tensors[0].dtype
    for parts in pieces(*tensors):
        kept, wanted, offered = (_rows(part, dtype) for part in parts)
        if dtype.is_floating_point:
            offered = wanted + (offered - wanted) * weight
        is_further = (offered - wanted).abs() > (kept - wanted).abs()
        parts[0].copy_(torch.where(is_further, offered, kept).view(parts[0].shape))


def excess(result: Tensor, expected: Tensor, allowed: float, floor: float = 0.0) -> Tensor:
    """
    The worst error as a multiple of what is allowed, so over 1 is wrong beyond doubt. It does not
    wait for the device. `floor` is an absolute allowance for a result of a few elements.
    """
    result, expected = plain(result), plain(expected)
    worst = torch.zeros((), dtype=torch.float32, device=result.device)
    for got, wanted in pieces(result, expected, limit=_AUDIT_PIECE):
        if result.is_floating_point():
            piece = _Piece(wanted, result.dtype)
            bound = piece.bound(allowed, floor if result.numel() < FEW else 0.0)
            ratio = piece.error(got).abs_().div_(bound.add_(piece.peak, alpha=allowed / 8)).max()
        else:
            # Without a witness, any one difference may be a tie or a rounding that fell otherwise.
            ratio = (got != wanted).sum() / (got.numel() + FEW) * 2
        worst = torch.maximum(worst, ratio.float())
    return worst
