"""Makes the arguments of a trial's case."""

import math

import torch

from ovd.torch._guard.calls.arguments import rebuild
from ovd.torch._guard.calls.layout import Layout, overlaps, span
from ovd.torch._guard.data import indices
from ovd.torch._guard.data.cases import Case
from ovd.torch._guard.data.distribution import Distribution
from ovd.torch._guard.data.fenced_memory import Memory, allocator_alignment, view_of
from ovd.torch._guard.data.values import (
    PIECE_ELEMENTS,
    Values,
    as_bits,
    piece_slices,
    pieces,
    snapshot,
    unexpanded,
)
from ovd.torch._guard.records import Args, GuardError, Kwargs

__all__ = ["Values", "make", "snapshot"]

# A larger tensor repeats its values. This is prime, so an offset that wraps reads other values.
_PERIOD = 1_048_583


def _allocate(case: Case, group: dict[int, Layout], memory: Memory | None) -> list[torch.Tensor]:
    """Tensors that share bytes, as far apart as in the call."""
    index, first = next(iter(group.items()))
    name = case.call.names[index]
    if memory is not None and first.device != memory.device:
        memory = None
    if memory is not None and len(group) == 1:
        return [memory.empty_strided(first.sizes, first.strides, first.dtype, name, first.address)]

    start = min(tensor.shared_offset for tensor in group.values())
    start -= (first.address + start) % max(tensor.dtype.itemsize for tensor in group.values())
    end = max(tensor.shared_offset + tensor.span_bytes for tensor in group.values())
    address = (first.address + start) % 512
    if memory is None:
        start -= address % allocator_alignment(first.device)
        block = torch.empty(
            end - start, dtype=torch.uint8, device=first.device, pin_memory=first.is_pinned
        )
    else:
        name = " and ".join(case.call.names[index] for index in group)
        block = memory.empty_strided((end - start,), (1,), torch.uint8, name, address)
    storage = block.untyped_storage()
    return [
        view_of(storage, tensor.dtype, tensor.shared_offset - start, tensor.sizes, tensor.strides)
        for tensor in group.values()
    ]


def _generate(tensor: torch.Tensor, values: Distribution, seed: int) -> None:
    if overlaps(tensor.shape, tensor.stride()):
        tensor = tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))
    generator = torch.Generator(tensor.device).manual_seed(seed)
    block = as_bits(values.draw(min(tensor.numel(), _PERIOD), tensor.dtype, generator))
    if tensor.numel() > _PERIOD:
        block = torch.cat([block, block[:PIECE_ELEMENTS]])
    start = 0
    for (target,) in pieces(as_bits(tensor), limit=PIECE_ELEMENTS):
        target.copy_(block[start : start + target.numel()].view(target.shape))
        start = (start + target.numel()) % _PERIOD


def _scale_rows(tensor: torch.Tensor, factors: tuple[float, ...]) -> None:
    tensor = tensor if tensor.dim() else tensor[None]
    dim = max(range(tensor.dim() - 1), key=tensor.size, default=0)
    for first, factor in enumerate(factors):
        rows = tensor.movedim(dim, 0)[first::4]
        for (part,) in pieces(rows):
            part.mul_(factor)
            if tensor.dtype == torch.float16:
                # What underflows would be 0, where right kernels disagree about some gradients.
                part.masked_fill_(part == 0, 2**-24)


def _stretch(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Repeats or drops elements evenly, which keeps sorted values sorted and a mask's diagonal."""
    bits, source = as_bits(tensor), as_bits(source)
    for piece in piece_slices(tensor.shape):
        part = source
        for dim, (cut, old, new) in enumerate(zip(piece, source.shape, tensor.shape, strict=True)):
            if old == new:
                part = part.narrow(dim, cut.start, cut.stop - cut.start)
            else:
                chosen = torch.arange(cut.start, cut.stop, device="cpu") * old // new
                part = part.index_select(dim, chosen)
        bits[piece].copy_(part)


def _fill(case: Case, index: int, tensor: torch.Tensor) -> None:
    tensor = unexpanded(tensor)
    if index in case.distributions and not case.is_live:
        _generate(tensor, case.distributions[index], seed=case.seed + index + 1)
        if factors := case.row_factors(index):
            _scale_rows(tensor, factors)
        return
    live = case.values.copies[index].tensor()
    if not case.is_own_size:
        old = case.call.token_dims.axes
        counts = dict(zip((*old, math.prod(old)), (*case.axes, case.tokens), strict=True))
        live = indices.fitted(live, tensor.shape, counts)
    _stretch(tensor, live)


def _make_valid(case: Case, args: Args, kwargs: Kwargs) -> None:
    if case.options.make_valid is None or case.is_live:
        return
    device = case.call.device
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    # It may draw random numbers, and must draw the same ones for the kernel and the reference.
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(0)
        try:
            case.options.make_valid(*args, **kwargs)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise GuardError(
                f"make_valid raised {type(error).__name__} for {case.text}: {error}"
            ) from error


def make(case: Case, memory: Memory | None) -> tuple[Args, Kwargs]:
    """The same values each time, in `memory` or else in PyTorch's. Each tensor is a leaf of
    autograd, and not an inference tensor."""
    layouts = case.tensors
    groups: dict[int, dict[int, Layout]] = {}
    for index, layout in layouts.items():
        if layout.same_as == index:
            groups.setdefault(layout.shares_with, {})[index] = layout

    with torch.inference_mode(False), torch.no_grad():
        tensors: dict[int, torch.Tensor] = {}
        for group in groups.values():
            tensors.update(zip(group, _allocate(case, group, memory), strict=True))
        # Where tensors share bytes, the live values come last: only they are sure to be valid.
        for index in sorted(tensors, key=lambda index: index not in case.distributions):
            _fill(case, index, tensors[index])
        for edit in case.edits:
            edit.function(unexpanded(tensors[edit.leaf]), *edit.arguments)
        leaves = (
            tensors[leaf.same_as] if isinstance(leaf, Layout) else leaf for leaf in case.leaves
        )
        args, kwargs = rebuild(case.call.args, case.call.kwargs, leaves)
        _make_valid(case, args, kwargs)
        for index, tensor in tensors.items():
            tensor.requires_grad_(layouts[index].requires_grad)
    return args, kwargs
