"""Copies of a call's live values, which the job sends to the trial worker and to nobody else."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ovd.torch._guard.calls.arguments import leaves
from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.records import Args, Kwargs

# Tensors are handled in pieces of this many elements, so no temporary is large.
PIECE_ELEMENTS = 1 << 20

_LIVE_BYTES = 64 << 20
# If a call's values do not all fit, each tensor larger than this is only sampled.
_WHOLE_BYTES = 4 << 20
_SAMPLE_ELEMENTS = 1 << 17
_INDEX_DTYPES = (torch.bool, torch.int16, torch.int32, torch.int64, torch.uint32, torch.uint64)
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Copy:
    """A tensor's elements, with one of each that a stride of 0 repeats."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    data: bytearray
    is_whole: bool  # or else a sample of its rows

    def tensor(self) -> torch.Tensor:
        if not self.data:
            return torch.empty(self.sizes, dtype=self.dtype, device="cpu")
        return torch.frombuffer(self.data, dtype=self.dtype).view(self.sizes)


@dataclass(frozen=True)
class Values:
    copies: dict[int, Copy]  # by leaf index

    @property
    def is_whole(self) -> bool:
        return all(copy.is_whole for copy in self.copies.values())


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """A view in which each dimension with a stride of 0 has a size of 1."""
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers, since PyTorch cannot copy or index all of its dtypes."""
    return tensor.view(_INTEGER_OF_SIZE.get(tensor.element_size(), tensor.dtype))


def piece_slices(sizes: Sequence[int], limit: int = PIECE_ELEMENTS) -> Iterator[tuple[slice, ...]]:
    """Cuts a tensor into blocks of at most `limit` elements, in row-major order."""
    if 0 in sizes:
        return
    room, steps = limit, []
    for size in reversed(sizes):
        steps.append(min(size, room))
        room = max(room // size, 1)
    cuts = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(sizes, reversed(steps), strict=True)
    )
    yield from itertools.product(*cuts)


def pieces(*tensors: torch.Tensor, limit: int = 0) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching views of tensors of one size. The default limit suits the first one's device."""
    limit = limit or PIECE_ELEMENTS * (4 if tensors[0].is_cuda else 1)
    if 0 < tensors[0].numel() <= limit:
        yield tensors
        return
    for slices in piece_slices(tensors[0].shape, limit):
        yield tuple(tensor[slices] for tensor in tensors)


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """A small view of evenly spaced rows. The rows are whole, unless one alone is too long."""
    steps = [1] * tensor.dim()
    # A batch of square matrices loses whole matrices first, since they may be triangular.
    is_square = tensor.dim() > 2 and tensor.shape[-1] == tensor.shape[-2]

    def size(dim: int) -> int:
        return -(-tensor.shape[dim] // steps[dim])

    while math.prod(map(size, range(tensor.dim()))) > _SAMPLE_ELEMENTS:
        leading = [dim for dim in range(tensor.dim() - 1) if size(dim) > 1]
        dim = leading[0] if leading and is_square else max(leading, key=size, default=-1)
        steps[dim] = 2 * steps[dim] + 1
    return tensor[tuple(slice(None, None, step) for step in steps)]


def _copy(tensor: torch.Tensor, is_whole: bool) -> Copy:
    source = as_bits(tensor) if is_whole else sample(as_bits(tensor))
    copy = Copy(tensor.dtype, tuple(source.shape), bytearray(source.nbytes), is_whole)
    for target, part in pieces(as_bits(copy.tensor()), source):
        target.copy_(part)
    return copy


def snapshot(call: Call, args: Args, kwargs: Kwargs) -> Values:
    """Waits for the current stream. Indices are always copied whole: a sample would be invalid."""
    live = leaves(args, kwargs)
    tensors = {
        index: unexpanded(live[index].detach())
        for index, layout in call.tensors.items()
        if layout.same_as == index
    }
    data = [tensor for tensor in tensors.values() if tensor.dtype not in _INDEX_DTYPES]
    fits = sum(tensor.nbytes for tensor in data) <= _LIVE_BYTES
    room, copies = _LIVE_BYTES, {}
    for index, tensor in tensors.items():
        is_whole = fits or tensor.dtype in _INDEX_DTYPES
        if not is_whole and tensor.nbytes <= min(room, _WHOLE_BYTES):
            is_whole, room = True, room - tensor.nbytes
        copies[index] = _copy(tensor, is_whole)
    return Values(copies)


def sampled(values: Values, call: Call, most_bytes: int) -> Values | None:
    """The indices, and a sample of the other values, in the dtypes of the call's tensors. None if
    that is too large."""
    copies, tensors = {}, call.tensors
    for index, copy in values.copies.items():
        if copy.dtype not in _INDEX_DTYPES:
            copy = _copy(sample(copy.tensor()).to(tensors[index].dtype), False)
        copies[index], most_bytes = copy, most_bytes - len(copy.data)
        if most_bytes < 0:
            return None
    return Values(copies)
