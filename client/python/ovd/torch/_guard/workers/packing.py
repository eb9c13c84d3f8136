"""Copies tensors to host memory and back, keeping their strides, alignment and shared storage."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ovd.torch._guard.calls.layout import span

# What PyTorch's allocators give, on the host and on a GPU.
_ALIGNMENT = {"cpu": 64, "cuda": 512}


@dataclass(frozen=True)
class _View:
    position: int
    dtype: torch.dtype
    offset_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class _Block:
    """The bytes of a storage that its views reach. Their offsets include the padding."""

    device: torch.device
    padding_bytes: int
    size_bytes: int
    views: list[_View]


@dataclass(frozen=True)
class Packed:
    """A list of tensors, any of which may be None."""

    count: int
    blocks: list[_Block]
    data: bytearray

    def as_tensor(self) -> Tensor:
        """The same memory as `data`, which is never empty."""
        return torch.frombuffer(self.data, dtype=torch.uint8)


def _over(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> Tensor:
    """A tensor on the storage, which autograd does not take for a view."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def _bytes_of_blocks(packed: Packed) -> Sequence[Tensor]:
    return packed.as_tensor()[:-1].split_with_sizes([block.size_bytes for block in packed.blocks])


def pack(tensors: Sequence[Tensor | None]) -> Packed:
    """Allocates nothing on a GPU."""
    by_storage: dict[tuple[torch.device, int], dict[int, Tensor]] = defaultdict(dict)
    for position, tensor in enumerate(tensors):
        if tensor is not None:
            tensor = tensor.detach().resolve_conj().resolve_neg()
            by_storage[tensor.device, tensor.untyped_storage().data_ptr()][position] = tensor
    blocks, sources = [], []
    for (device, address), group in by_storage.items():
        starts = {i: int(each.storage_offset()) * each.itemsize for i, each in group.items()}
        ends = [
            starts[i] + span(each.shape, each.stride()) * each.itemsize
            for i, each in group.items()
            if each.numel()
        ]
        start = min(starts.values())
        size, padding = (
            max(ends, default=start) - start,
            (address + start) % _ALIGNMENT[device.type],
        )
        views = [
            _View(i, each.dtype, starts[i] - start + padding, tuple(each.shape), each.stride())
            for i, each in group.items()
        ]
        blocks.append(_Block(device, padding, size, views))
        storage = next(iter(group.values())).untyped_storage()
        sources.append(_over(storage, torch.uint8, start, (size,), (1,)))
    data = bytearray(sum(block.size_bytes for block in blocks) + 1)
    packed = Packed(len(tensors), blocks, data)
    for target, source in zip(_bytes_of_blocks(packed), sources, strict=True):
        target.copy_(source)
    return packed


def unpack(packed: Packed) -> list[Tensor | None]:
    """New tensors, on the devices that the originals were on."""
    tensors: list[Tensor | None] = [None] * packed.count
    for block, source in zip(packed.blocks, _bytes_of_blocks(packed), strict=True):
        size = block.padding_bytes + block.size_bytes
        memory = torch.empty(size, dtype=torch.uint8, device=block.device)
        memory[block.padding_bytes :].copy_(source)
        for view in block.views:
            offset = view.offset_bytes // view.dtype.itemsize
            layout = (offset, view.sizes, view.strides)
            tensors[view.position] = _over(memory.untyped_storage(), view.dtype, *layout)
    return tensors


def alias(tensor: Tensor) -> Tensor:
    """The same elements, with a version and a history of their own."""
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return _over(tensor.untyped_storage(), tensor.dtype, *layout)
