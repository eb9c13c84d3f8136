"""Tensors in a client's buffers, their bits, and comparing them with exact answers."""

import copy
import math

import numpy as np

STORAGE = {"f32": np.uint32, "f16": np.uint16, "bf16": np.uint16, "i32": np.int32, "e4m3": np.uint8}
TOLERANCE = {"f32": 1e-5, "f16": 1e-3, "bf16": 4e-3, "e4m3": 6e-3}
# By default, fills every byte of a buffer that is not an element. It is finite in every dtype.
CANARY = 0x5A
GUARD_BYTES = 64


def e4m3_tables():
    """The value of each code; and the code for the first 12 bits of each f32, towards zero."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    values = np.where(exponent, 8 + fraction, 2 * fraction) * 2.0 ** (exponent - 10)
    floats = (np.arange(2048, dtype=np.uint32) << 20).view(np.float32)
    with np.errstate(invalid="ignore"):
        codes = np.searchsorted(values, floats, "right") - 1
    values[-1] = np.nan
    return np.concatenate([values, -values]), np.uint8(np.concatenate([codes, codes + 128]))


E4M3_VALUES, E4M3_CODES = e4m3_tables()


def to_bits(values, dtype):
    if dtype == "i32":
        return np.asarray(values, np.int32)
    if dtype == "f16":
        return np.asarray(values, np.float16).view(np.uint16)
    bits = np.asarray(values, np.float32).view(np.uint32)
    # Truncating will do for inputs: exact answers are worked out from what was stored.
    if dtype == "e4m3":
        return E4M3_CODES[bits >> 20]
    return bits if dtype == "f32" else (bits >> 16).astype(np.uint16)


def from_bits(bits, dtype):
    if dtype == "i32":
        return bits
    if dtype == "e4m3":
        return E4M3_VALUES[bits]
    if dtype == "bf16":
        bits = bits.astype(np.uint32) << 16
    with np.errstate(invalid="ignore"):
        return bits.view(np.float16 if dtype == "f16" else np.float32).astype(np.float64)


def rounded(values, dtype):
    """Finite values as float32, rounded to the nearest of `dtype`, and to the even one in a tie."""
    values = np.asarray(values, np.float32)
    if dtype == "bf16":
        bits = values.view(np.uint32)
        values = (bits + 0x7FFF + (bits >> 16 & 1)).view(np.float32)
    return np.float32(from_bits(to_bits(values, dtype), dtype))


def assert_close(got, want, tolerance, name, floor=0):
    """
    Row by row, so that one bad row cannot hide. Non-finite must match non-finite. `floor` is an
    absolute error that each row is allowed besides.
    """
    finite = np.isfinite(want)
    assert np.array_equal(np.isfinite(got), finite), f"{name} is finite in the wrong places"
    got, want = np.where(finite, got, 0), np.where(finite, want, 0)
    error, size = np.linalg.norm(got - want, axis=-1), np.linalg.norm(want, axis=-1)
    wrong = np.flatnonzero(error > tolerance * size + floor + 1e-7)
    assert not wrong.size, f"{name} is wrong in {wrong.size} rows, first in row {wrong[0]}"


class Tensor:
    """A view in a buffer of its own, amid `canary` bytes. `offset` and `strides` count elements."""

    def __init__(self, allocate, name, dtype, sizes, strides=None, offset=0, canary=CANARY):
        self.name, self.dtype, self.sizes = name, dtype, tuple(sizes)
        self.given_strides, self.canary = strides, canary
        self.strides = strides or [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
        self.item_bytes = STORAGE[dtype]().itemsize
        self.offset = offset * self.item_bytes
        last = sum(max(n - 1, 0) * step for n, step in zip(sizes, self.strides, strict=True))
        self.bytes = self.offset + (last + 1) * self.item_bytes + GUARD_BYTES
        self.buffer = allocate(self.bytes)

    def alias(self, name):
        """The same elements of the same buffer, under another name."""
        other = copy.copy(self)
        other.name = name
        return other

    def message(self):
        return {
            "name": self.name,
            "buffer": self.buffer.id,
            "offset": self.buffer.start + self.offset,
            "dtype": f"DTYPE_{self.dtype.upper()}",
            "sizes": self.sizes,
            "strides": self.given_strides or [],
        }

    def _view(self, raw):
        strides = [stride * self.item_bytes for stride in self.strides]
        return np.ndarray(self.sizes, STORAGE[self.dtype], raw, self.offset, strides)

    def _image(self, bits=None):
        raw = np.full(self.bytes, self.canary, np.uint8)
        if bits is not None:
            self._view(raw)[...] = bits
        return raw

    def raw(self):
        return self.buffer.memory.read(self.bytes, self.buffer.start)

    def bits(self):
        return self._view(self.raw()).copy()

    def values(self):
        return from_bits(self.bits(), self.dtype)

    def stored_bits(self):
        """What was last stored, whatever has been written over it since."""
        return self._view(self.stored).copy()

    def stored_values(self):
        return from_bits(self.stored_bits(), self.dtype)

    def store(self, values):
        self.store_bits(to_bits(values, self.dtype))

    def store_bits(self, bits):
        self.stored = self._image(bits)
        self.buffer.memory.write(self.stored, self.buffer.start)

    def clear(self):
        self.store_bits(None)

    def untouched(self):
        return np.array_equal(self.raw(), self.stored)

    def gaps_untouched(self):
        raw, expected = self.raw(), self.stored.copy()
        self._view(expected)[...] = self._view(raw)
        return np.array_equal(raw, expected)

    def change_gaps(self, count):
        """Rewrites that many bytes between the first element and the last, and no element."""
        ones, zeros = (self._image(np.full(self.sizes, bit)) for bit in (1, 0))
        starts = np.flatnonzero(ones != zeros)
        gaps = np.setdiff1d(np.arange(starts[0], starts[-1], self.item_bytes), starts)
        for at in gaps[np.linspace(0, gaps.size - 1, count, dtype=int)].tolist():
            self.stored[at] ^= 0xFF
            self.buffer.memory.write(self.stored[at : at + 1], self.buffer.start + at)
