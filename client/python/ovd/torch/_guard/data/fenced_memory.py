"""Memory in which a kernel's stray accesses show: a near write changes a guard band, and anything
farther off faults."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self, cast

import torch

from ovd.torch._guard.calls.layout import DIVISOR, memory_order, overlaps, span
from ovd.torch._guard.data import mappings
from ovd.torch._guard.data.interception import Interception
from ovd.torch._guard.data.values import as_bits, pieces, unexpanded

_BAND_BYTES = 128 << 10
# Repeated, each of these bytes is a NaN or a huge number in every float type. Tensors get different
# ones, so that a kernel that copies one's guard band to another's still changes it.
_INPUT_FILLS = (0xFF, 0x7F, 0xFE)
_KERNEL_FILLS = (0x7E, 0xFD, 0x7D, 0xFC)
# Checking freed tensors waits for the device, so they are checked in batches of this size.
_FREED_BYTES = 32 << 20
# A kernel's further small tensors come from PyTorch, since each mapping takes 2 MiB of a GPU.
_MOST_TENSORS = 64
_SMALL_BYTES = 2 << 20
# Larger gaps on the host are left untouched, so that they take no memory.
_HOST_GAP_BYTES = 256 << 20


def allocator_alignment(device: torch.device) -> int:
    """What PyTorch promises of a new tensor's address."""
    return 512 if device.type == "cuda" else 64


def bytes_held(
    sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> int:
    """The memory that a tensor takes here, without its guard bands."""
    whole, elements = span(sizes, strides) * dtype.itemsize, math.prod(sizes) * dtype.itemsize
    if device.type == "cpu" and whole - elements > _HOST_GAP_BYTES:
        rows = math.prod(size for size, stride in zip(sizes, strides, strict=True) if stride > 1)
        return min(whole, elements + rows * mappings.rounded(device, 1))
    return whole


def view_of(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset_bytes: int,
    sizes: Sequence[int],
    strides: Sequence[int],
) -> torch.Tensor:
    """A tensor that autograd does not take for a view of another."""
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, offset_bytes // dtype.itemsize, sizes, strides)


def _storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return cast(torch.UntypedStorage, storage)


def _resize_within(size: int, wanted: int) -> None:
    """Stands for a storage's resize_, with which libraries free a tensor early and get it back."""
    if wanted > size:
        raise torch.OutOfMemoryError(f"a trial cannot grow a storage from {size} to {wanted} bytes")


def _gaps(body: torch.Tensor, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of the bytes of `body` that lie between the tensor's elements."""
    sizes, inner = list(tensor.shape), tensor.element_size()
    strides = [stride * inner for stride in tensor.stride()]
    order = memory_order(sizes, strides)
    for level, dim in enumerate(order):
        if strides[dim] > inner:
            outer = order[:level:-1]
            yield body.as_strided(
                (*(sizes[d] for d in outer), sizes[dim] - 1, strides[dim] - inner),
                (*(strides[d] for d in outer), strides[dim], 1),
                body.storage_offset() + inner,
            )
        inner += (sizes[dim] - 1) * strides[dim]


@dataclass(eq=False)
class _Block:
    """One tensor's memory."""

    name: str
    mapping: mappings.Mapping
    start: int  # of the tensor, in bytes from the mapping's
    size: int  # from the tensor's first byte to its last
    held: int  # the bytes of the mapping that take memory
    fill: int
    guarded: list[torch.Tensor]  # views of the bytes that must stay `fill`
    is_freed: bool = False

    def first_change(self, view: torch.Tensor) -> str:
        for (part,) in pieces(view):
            if (changed := (part != self.fill).nonzero()).numel():
                position = zip(changed[0].tolist(), part.stride(), strict=True)
                offset = int(part.storage_offset()) + sum(i * step for i, step in position)
                if offset < self.start:
                    return f"byte {self.start - offset} before {self.name} changed"
                if offset >= self.start + self.size:
                    return f"byte {offset - self.start - self.size} after {self.name} changed"
                return f"byte {offset - self.start} of {self.name}, between its elements, changed"
        return f"a byte beside {self.name} changed"


def _first_change(blocks: Sequence[_Block]) -> str | None:
    views = [(block, view) for block in blocks for view in block.guarded]
    if not views:
        return None
    # Reductions need no temporaries, and one transfer waits for them all.
    extremes = [extreme for _, view in views for extreme in (view.amin(), view.amax())]
    for (block, view), pair in zip(views, torch.stack(extremes).view(-1, 2).tolist(), strict=True):
        if pair != [block.fill, block.fill]:
            return block.first_change(view)
    return None


class Memory:
    """The memory of one run of a kernel.

    `placement` is "between" two guard bands, or at the "end" or the "start" of the mapped pages,
    where even a read beyond that side faults. A tensor that outlives the context, as in a library's
    cache, stays valid, and its memory is freed with it.
    """

    def __init__(self, device: torch.device, placement: str) -> None:
        if placement not in ("between", "end", "start"):
            raise ValueError(f"placement is {placement!r}: expected between, end or start")
        self.device = self._with_index(device)
        self.peak_bytes = 0
        self._placement = placement
        self._blocks: list[_Block] = []
        self._made = 0
        self._found: str | None = None
        self._is_closed = False

    @staticmethod
    def _with_index(device: torch.device) -> torch.device:
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu") if device.type == "cpu" else device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        freed = [block for block in self._blocks if block.is_freed]
        self._blocks, self._is_closed = [], True
        self._release(freed)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _release(self, blocks: Sequence[_Block]) -> None:
        # After a fault every CUDA call fails. The caller's next one reports it.
        with contextlib.suppress(RuntimeError):
            self._synchronize()
            for block in blocks:
                mappings.give_back(block.mapping)

    def _on_free(self, block: _Block) -> None:
        block.is_freed = True
        if self._is_closed:
            self._release([block])

    def _reclaim(self, wanted: int) -> None:
        freed = [block for block in self._blocks if block.is_freed]
        is_due = wanted + sum(block.held for block in freed) > _FREED_BYTES
        if freed and (is_due or len(self._blocks) >= _MOST_TENSORS):
            self._synchronize()
            self._found = self._found or _first_change(freed)
            self._blocks = [block for block in self._blocks if block not in freed]
            self._release(freed)

    def _allocate(
        self, like: torch.Tensor, name: str, offset: int, alignment: int, fill: int
    ) -> tuple[torch.Tensor, _Block]:
        """The address is `offset` modulo `alignment`. `like` may be a meta tensor."""
        sizes, strides = like.shape, like.stride()
        size = span(sizes, strides) * like.element_size()
        held = bytes_held(sizes, strides, like.dtype, self.device)
        mapping = mappings.take(self.device, size + 2 * _BAND_BYTES + alignment)
        if self._placement == "end":
            start = (mapping.size - size - offset) // alignment * alignment + offset
        else:
            start = offset + (_BAND_BYTES if self._placement == "between" else 0)

        whole = _storage_at(mapping.address, mapping.size, self.device)
        every_byte = view_of(whole, torch.uint8, 0, (mapping.size,), (1,))
        bands = [band for band in (every_byte[:start], every_byte[start + size :]) if len(band)]
        storage = _storage_at(mapping.address + start, size, self.device)
        tensor = view_of(storage, like.dtype, 0, sizes, strides)
        block = _Block(name, mapping, start, size, mapping.size - size + held, fill, bands)
        self._blocks.append(block)
        self._made += 1
        self.peak_bytes = max(self.peak_bytes, sum(block.held for block in self._blocks))
        # PyTorch keeps a storage's Python object for as long as any tensor uses it.
        weakref.finalize(storage, self._on_free, block).atexit = False
        vars(storage)["resize_"] = functools.partial(_resize_within, size)
        if held == size:
            every_byte.fill_(fill)
        else:
            for band in bands:
                band.fill_(fill)
            bits = as_bits(unexpanded(tensor))
            bits.fill_(torch.full((16,), fill, dtype=torch.uint8).view(bits.dtype)[0])
        return tensor, block

    def empty_strided(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        name: str,
        offset_bytes: int = 0,
    ) -> torch.Tensor:
        """A poisoned tensor whose address is `offset_bytes` modulo 512. At the end or the start of
        its pages that holds only modulo 16, which is all that its class promises."""
        if 0 in sizes:
            return torch.empty_strided(sizes, strides, dtype=dtype, device=self.device)
        like = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
        alignment = 512 if self._placement == "between" else DIVISOR
        fill = _INPUT_FILLS[self._made % len(_INPUT_FILLS)]
        self._reclaim(like.nbytes)
        tensor, block = self._allocate(like, name, offset_bytes % alignment, alignment, fill)
        if block.held == block.mapping.size and not overlaps(sizes, strides):
            whole = block.guarded[0].as_strided((block.size,), (1,), block.start)
            block.guarded += _gaps(whole, like)
        return tensor

    def _for_kernel(
        self, poison: int, like: torch.Tensor, device: torch.device, op: str
    ) -> torch.Tensor | None:
        if self._is_closed or not like.numel() or self._with_index(device) != self.device:
            return None
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None
        self._reclaim(like.nbytes)
        if len(self._blocks) >= _MOST_TENSORS and like.nbytes < _SMALL_BYTES:
            tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
        else:
            dtype = str(like.dtype).removeprefix("torch.")
            name = f"the kernel's {dtype}{list(like.shape)} from {op}"
            fill = _KERNEL_FILLS[self._made % len(_KERNEL_FILLS)]
            tensor, _ = self._allocate(like, name, 0, allocator_alignment(device), fill)
        if "empty" in op:
            storage = tensor.untyped_storage()
            view_of(storage, torch.uint8, 0, (storage.nbytes(),), (1,)).fill_(poison & 0xFF)
        return tensor

    def intercept(self, poison: int) -> contextlib.AbstractContextManager[object]:
        """Within this, the tensors that torch.empty, zeros, clone and their like return come from
        here, in a backward pass too. Each byte of an uninitialised one is `poison`."""
        return Interception(functools.partial(self._for_kernel, poison))

    def stray_write(self) -> str | None:
        """Waits for the device, and describes the first byte that changed outside any tensor."""
        self._synchronize()
        with torch._C._DisableTorchDispatch():
            return self._found or _first_change(self._blocks)
