"""How a tensor lies in memory, and how it would lie with another number of tokens."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

# Triton compiles one kernel for the addresses and integers that this divides, and one for the rest.
DIVISOR = 16


def span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last."""
    if 0 in sizes:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def memory_order(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions along which the address changes, innermost first."""
    moving = (dim for dim, size in enumerate(sizes) if size > 1 and strides[dim])
    return sorted(moving, key=strides.__getitem__)


def overlaps(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether elements may share an address, other than by a stride of 0."""
    inner = 1
    for dim in memory_order(sizes, strides):
        if strides[dim] < inner:
            return True
        inner += (sizes[dim] - 1) * strides[dim]
    return False


@dataclass(frozen=True)
class Layout:
    """A tensor without its contents."""

    dtype: torch.dtype
    device: torch.device
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool
    is_parameter: bool
    address: int  # modulo 512
    # The leaf index of the first tensor whose bytes overlap this one's, or else its own, and how
    # many bytes after that tensor this one starts.
    shares_with: int
    shared_offset: int
    # The first leaf that is this very object.
    same_as: int
    is_pinned: bool = False

    @property
    def holds_indices(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    @property
    def span_bytes(self) -> int:
        return span(self.sizes, self.strides) * self.dtype.itemsize

    def _steps(self, token_dims: Collection[int]) -> Iterator[tuple[int, int, str]]:
        """Each dimension in memory order, the stride that would leave no gap, and how its own
        stride follows that one: "fixed" for not at all, "multiple" or "padded"."""
        dense, is_outside_tokens = 1, False
        for dim in memory_order(self.sizes, self.strides):
            stride = self.strides[dim]
            if not is_outside_tokens or stride < dense:
                yield dim, dense, "fixed"
            else:
                yield dim, dense, "padded" if stride % dense else "multiple"
            dense = stride * self.sizes[dim]
            is_outside_tokens |= dim in token_dims

    def stride_class(self, token_dims: Collection[int]) -> list[object]:
        """What stays the same in the strides when the token dimensions are resized."""
        held: list[object] = []
        for dim, dense, kind in self._steps(token_dims):
            stride = self.strides[dim]
            if kind == "padded":
                held.append((dim, kind, math.gcd(stride, DIVISOR), stride.bit_length()))
            else:
                held.append((dim, kind, stride if kind == "fixed" else stride // dense))
        return held

    def is_padded(self, token_dims: Collection[int]) -> bool:
        """Whether resized() must guess at a stride."""
        return any(kind == "padded" for _, _, kind in self._steps(token_dims))

    def resized(self, sizes: Sequence[int], token_dims: Collection[int]) -> Self:
        strides, new_dense = list(self.strides), 1
        extents = {}
        for dim, dense, kind in self._steps(token_dims):
            stride = self.strides[dim]
            if kind == "multiple":
                strides[dim] = stride // dense * new_dense
            elif kind == "padded":
                unit = math.gcd(stride, DIVISOR)
                padding = (stride - dense) // unit * unit
                strides[dim] = -(-new_dense // unit) * unit + padding
            new_dense = extents[stride * self.sizes[dim]] = strides[dim] * sizes[dim]
        # No address depends on these strides, but kernels check them, as for contiguity.
        for dim, size in enumerate(sizes):
            if size == 1:
                strides[dim] = extents.get(strides[dim], strides[dim])
        return replace(self, sizes=tuple(sizes), strides=tuple(strides))


def layouts(tensors: dict[int, torch.Tensor], device: torch.device) -> dict[int, Layout]:
    """Describes a call's tensors, given by leaf index. `device` is where the call runs."""
    starts = {index: tensor.data_ptr() for index, tensor in tensors.items()}
    # Views of one buffer that lie apart, as sharded parameters do, cannot affect each other.
    groups: list[list[int]] = []
    end = 0
    for index in sorted(starts, key=starts.__getitem__):
        tensor = tensors[index]
        length = span(tensor.shape, tensor.stride()) * tensor.element_size()
        if length and starts[index] < end:
            groups[-1].append(index)
        else:
            groups.insert(len(groups) if length else 0, [index])
        end = max(end, starts[index] + length if length else 0)
    first_of_group = {index: min(group) for group in groups for index in group}
    first_of_object: dict[int, int] = {}
    return {
        index: Layout(
            dtype=tensor.dtype,
            device=tensor.device,
            sizes=tuple(tensor.shape),
            strides=tensor.stride(),
            requires_grad=tensor.requires_grad,
            is_parameter=isinstance(tensor, torch.nn.Parameter),
            address=starts[index] % 512,
            shares_with=first_of_group[index],
            shared_offset=starts[index] - starts[first_of_group[index]],
            same_as=first_of_object.setdefault(id(tensor), index),
            is_pinned=tensor.device != device and tensor.is_pinned(),
        )
        for index, tensor in tensors.items()
    }
