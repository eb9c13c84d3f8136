"""Finds the dimensions of a call's tensors that count tokens.

A wrong guess is safe. It becomes part of the class, so it covers only calls that fit it, and a
trial's case that the reference rejects is no evidence against the kernel.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ovd.torch._guard.calls.arguments import positional_name
from ovd.torch._guard.calls.layout import Layout
from ovd.torch._guard.records import GuardError, Options

# For each token dimension of a tensor, the axes whose product is its size.
Links = dict[int, tuple[int, ...]]


@dataclass(frozen=True)
class TokenDims:
    """An axis is a size, such as the batch's, that may change from call to call.

    A size of 0 or 1 is never an axis. It may be broadcast, and Triton compiles another kernel for
    it, so such a call has a class of its own.
    """

    axes: tuple[int, ...]
    links: dict[int, Links]  # by leaf index
    count: int  # of tokens
    main: int  # the leaf index of the tensor that the axes were taken from
    # The axes that may count something else, such as heads.
    doubtful_axes: frozenset[int] = frozenset()

    def sizes(self, index: int, layout: Layout, axes: Sequence[int]) -> tuple[int, ...]:
        """The sizes that a tensor has when the axes are these."""
        links = self.links.get(index, {})
        return tuple(
            math.prod(axes[axis] for axis in links[dim]) if dim in links else size
            for dim, size in enumerate(layout.sizes)
        )


def _run_of_axes(size: int, axes: Sequence[int], first: int) -> tuple[int, ...]:
    """The first consecutive axes, from `first` on, whose product is `size`."""
    for start in range(first, len(axes)):
        for stop in range(start + 1, len(axes) + 1):
            if math.prod(axes[start:stop]) == size:
                return tuple(range(start, stop))
    return ()


def _main_tensor(tensors: dict[int, Layout]) -> int:
    """The first tensor, unless that looks like a weight or a table."""
    shaped = [index for index, tensor in tensors.items() if tensor.sizes] or list(tensors)
    inputs = [index for index in shaped if not tensors[index].is_parameter] or shaped
    first, rest = tensors[inputs[0]], inputs[1:]
    if first.holds_indices or len(first.sizes) != 2:
        return inputs[0]
    for index in rest:
        labels = tensors[index]
        if not labels.holds_indices or math.prod(labels.sizes) in (first.sizes[0], 1):
            continue
        for other in rest:
            sizes = tensors[other].sizes
            if sizes[-1] == first.sizes[1] and math.prod(sizes[:-1]) == math.prod(labels.sizes):
                return other
        is_lookup = len(shaped) == 2 and labels.sizes[0] != first.sizes[0]
        if is_lookup and labels.dtype == torch.int64:
            return index
    return inputs[0]


def _link(tensor: Layout, main: Layout, dims: Sequence[int]) -> Links:
    """Matches a tensor's dimensions with `dims`, the token dimensions of the main tensor."""
    sizes, axes = tensor.sizes, [main.sizes[dim] for dim in dims]
    if tensor.is_parameter or not sizes or not dims:
        return {}
    last, width = len(sizes) - 1, main.sizes[-1]
    has_width = len(main.sizes) - 1 not in dims and not tensor.holds_indices
    if has_width and last == 1 and sizes[0] == width and sizes[1] not in (1, width):
        return {}  # the right side of a product

    links: Links = {}
    if len(sizes) == len(main.sizes):
        links = {dim: (axis,) for axis, dim in enumerate(dims) if sizes[dim] == axes[axis]}
    elif last and sizes[last] == width:
        # It may be broadcast, which aligns the last dimensions.
        shift = len(main.sizes) - len(sizes)
        if shift > 0 and all(size in (1, main.sizes[d + shift]) for d, size in enumerate(sizes)):
            aligned = [(dim - shift, axis) for axis, dim in enumerate(dims) if dim >= shift]
            return {dim: (axis,) for dim, axis in aligned if sizes[dim] > 1}
    if not links:
        first = 0
        for dim, size in enumerate(sizes):
            if size == 1 or (size in main.sizes[:-1] and size not in axes):
                continue
            is_width = dim == last and size == width and has_width
            if is_width or not (run := _run_of_axes(size, axes, first)):
                break
            links[dim], first = run, run[-1] + 1
    # An attention mask has the sequence as its last dimension too.
    is_square = last > 0 and last - 1 in links and sizes[last] == sizes[last - 1]
    is_padding_mask = last == 3 and sizes[1:3] == (1, 1) and sizes[last] == axes[-1]
    if len(main.sizes) > 2 and sizes[last] != width and (is_square or is_padding_mask):
        links[last] = links[last - 1] if is_square else (len(axes) - 1,)
    return links


def _feature_dims(tensor: Layout, main: Layout, dims: Sequence[int]) -> set[int]:
    """Those of `dims` that this tensor shows to count heads or channels."""
    rank, sizes = len(main.sizes), tensor.sizes
    if rank < 3 or not sizes:
        return set()
    if tensor.is_parameter:
        if len(sizes) < rank and sizes == main.sizes[-len(sizes) :]:
            return set(range(rank - len(sizes), rank))
        return {1} if sizes == main.sizes[1:2] else set()
    if len(sizes) == rank and sizes[-1] == main.sizes[-1]:
        if any(sizes[dim] == main.sizes[dim] for dim in range(rank - 1)):
            return {dim for dim in dims if sizes[dim] not in (1, main.sizes[dim])}
    elif rank > 3 and len(sizes) > 2:
        linked = {dims[axis] for run in _link(tensor, main, dims).values() for axis in run}
        if linked - {0}:
            return set(dims) - linked - {0}
    return set()


def _guess(tensors: dict[int, Layout], device: torch.device) -> TokenDims:
    index = _main_tensor({i: tensor for i, tensor in tensors.items() if tensor.device == device})
    main = tensors[index]
    rank = len(main.sizes)
    leading = range(rank if rank == 1 or main.dtype in (torch.int32, torch.int64) else rank - 1)
    if any(main.sizes[dim] == 0 for dim in leading):
        return TokenDims((), {}, 0, index)
    dims = [dim for dim in leading if main.sizes[dim] > 1]
    others = {i: tensor for i, tensor in tensors.items() if tensor.same_as != main.same_as}
    for tensor in others.values():
        features = _feature_dims(tensor, main, dims)
        dims = [dim for dim in dims if dim not in features]

    own: Links = {dim: (axis,) for axis, dim in enumerate(dims)}
    links = {i: _link(others[i], main, dims) if i in others else own for i in tensors}
    axes = tuple(main.sizes[dim] for dim in dims)
    # Of several inner dimensions, the longest is taken for the sequence.
    inner = sorted((axis for axis, dim in enumerate(dims) if dim), key=axes.__getitem__)
    doubtful = set(inner[:-1])
    # Square matrices, such as attention's scores, may have to stay square.
    is_square = rank - 2 in dims and rank - 1 not in dims and main.sizes[-2] == main.sizes[-1]
    if is_square and all(len(tensor.sizes) > 2 for tensor in tensors.values()):
        doubtful.add(dims.index(rank - 2))
    return TokenDims(axes, links, math.prod(axes), index, frozenset(doubtful))


def _declared_dims(name: str, tensor: Layout, dims: object) -> list[int]:
    listed: list[Any] = list(dims) if isinstance(dims, Sequence) else [dims]
    rank = len(tensor.sizes)
    for dim in listed:
        if not isinstance(dim, int) or isinstance(dim, bool):
            raise GuardError(f"tokens gives {dims!r} for {name}: expected one or more dimensions")
        if not -rank <= dim < rank:
            raise GuardError(f"tokens gives dimension {dim} of {name}, which has {rank} dimensions")
    found = sorted({dim % rank for dim in listed})
    if len(found) < len(listed):
        raise GuardError(f"tokens gives a dimension of {name} twice: {dims!r}")
    return found


def _declared_tensors(
    key: object, names: Sequence[str], leaves: Sequence[object], options: Options
) -> list[int]:
    """The leaf indices of the tensors that a key of `tokens` names. An optional one is absent."""
    if isinstance(key, bool) or not isinstance(key, str | int) or (type(key) is int and key < 0):
        raise GuardError(f"tokens has the key {key!r}: expected an argument's name or position")
    name = positional_name(key, options.parameters) if isinstance(key, int) else key
    found = [i for i, leaf in enumerate(names) if leaf == name or leaf.startswith(f"{name}[")]
    known = dict.fromkeys((*options.parameters, *options.keywords, *names))
    if not found and name not in known:
        raise GuardError(f"tokens names {key!r}, which is none of the arguments {', '.join(known)}")
    tensors = [index for index in found if isinstance(leaves[index], Layout)]
    if not tensors and any(leaves[index] is not None for index in found):
        raise GuardError(f"tokens names {name}, which is not a tensor")
    return tensors


def _declared(names: Sequence[str], leaves: Sequence[object], options: Options) -> TokenDims:
    if not isinstance(options.tokens, Mapping):
        raise GuardError(f"tokens is {options.tokens!r}: expected a dict such as {{'x': 0}}")
    tensors = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Layout)}
    axes: list[int] = []
    links: dict[int, Links] = {}
    is_empty = False
    for key, dims in options.tokens.items():
        for index in _declared_tensors(key, names, leaves, options):
            known, first = tuple(axes), 0
            links[index] = {}
            for dim in _declared_dims(names[index], tensors[index], dims):
                size = tensors[index].sizes[dim]
                is_empty |= size == 0
                if size < 2:
                    continue
                run = _run_of_axes(size, known, first) or _run_of_axes(size, known, 0)
                if not run:
                    run = (len(axes),)
                    axes.append(size)
                links[index][dim], first = run, run[-1] + 1
    main = next(iter(links or tensors))
    if is_empty:
        return TokenDims((), {}, 0, main)
    # A tensor that is passed twice need only be named once.
    of_object = {tensors[index].same_as: found for index, found in links.items()}
    links = {index: of_object.get(tensor.same_as, {}) for index, tensor in tensors.items()}
    return TokenDims(tuple(axes), links, math.prod(axes), tensors[main].same_as)


def find(
    names: Sequence[str], leaves: Sequence[object], device: torch.device, options: Options
) -> TokenDims:
    """`leaves` has a Layout for each tensor, of which there is at least one."""
    if options.tokens is not None:
        return _declared(names, leaves, options)
    return _guess({i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Layout)}, device)
