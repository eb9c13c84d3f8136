"""Describes a call of a guard, and the class of calls that one trial stands for."""

import enum
import hashlib
import math
import numbers
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ovd.torch._guard.calls import token_dims, torch_modes
from ovd.torch._guard.calls.arguments import leaves, named_leaves, outline, rebuild
from ovd.torch._guard.calls.layout import DIVISOR, Layout, layouts
from ovd.torch._guard.calls.token_dims import TokenDims
from ovd.torch._guard.records import Args, Kwargs, Options

__all__ = [
    "Call",
    "describe",
    "is_covered",
    "leaves",
    "modes",
    "rebuild",
    "round_up",
    "text_of",
    "with_exact_axes",
]

_PLAIN = (type(None), numbers.Number, str, bytes, torch.dtype, torch.device, torch.Size, enum.Enum)
_METHOD_HINT = ". Guard a method once it is bound: self.f = guard(self.kernel, self.plain)"
_DTYPE_NAMES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float64: "f64",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}


@dataclass(frozen=True)
class Call:
    """A call without its tensors. Leaf indices are into the list that leaves() returns."""

    keys: str  # as "m=100 n=4096 dtype=bf16 grad=no args=8315"
    class_keys: str  # the same with m rounded up
    text: str
    tokens: int
    needs_grad: bool
    device: torch.device | None  # None if ovd cannot try the call
    names: tuple[str, ...]
    scalars: dict[int, object]  # the ints and floats that the class holds by value
    family: str  # like `args`, but without the values of `scalars` and `varying`
    sizes: tuple[object, ...]  # only the tensors' dtypes and sizes
    # The arguments, with a Layout in place of each tensor.
    args: Args
    kwargs: Kwargs
    modes: torch_modes.Modes
    token_dims: TokenDims
    # The ints that follow the tokens: each is a factor times the product of some axes.
    linked: dict[int, tuple[int, tuple[int, ...]]]
    varying: frozenset[int]
    has_exact_axes: bool = False  # see with_exact_axes()

    @property
    def leaves(self) -> list[Any]:
        return leaves(self.args, self.kwargs)

    @property
    def tensors(self) -> dict[int, Layout]:
        return {index: leaf for index, leaf in enumerate(self.leaves) if isinstance(leaf, Layout)}


def round_up(count: int) -> int:
    """The top of a count's class."""
    return count and 1 << (count - 1).bit_length()


def text_of(names: Sequence[str], values: Sequence[object]) -> str:
    def show(value: object) -> str:
        if isinstance(value, Layout):
            dtype = _DTYPE_NAMES.get(value.dtype) or str(value.dtype).removeprefix("torch.")
            return f"{dtype}{list(value.sizes)}"
        return repr(value)

    return ", ".join(f"{name}={show(value)}" for name, value in zip(names, values, strict=True))


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and (tensor.is_cuda or tensor.is_cpu)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._is_functional_tensor(tensor)
        and torch._C._has_storage(tensor)
    )


def _device(tensors: Sequence[torch.Tensor]) -> torch.device | None:
    if not tensors or not all(map(_is_plain, tensors)):
        return None
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    return None if len(gpus) > 1 else gpus.pop() if gpus else torch.device("cpu")


def _linked_ints(
    values: Sequence[Any], dims: TokenDims, varying: frozenset[int]
) -> dict[int, tuple[int, tuple[int, ...]]]:
    if not dims.axes or not any(type(value) is int for value in values):
        return {}
    every = tuple(range(len(dims.axes)))
    follows: dict[int, tuple[int, tuple[int, ...]]] = {
        size: (1, (axis,)) for axis, size in enumerate(dims.axes)
    }
    if (elements := math.prod(values[dims.main].sizes)) and elements % dims.count == 0:
        follows[elements] = (elements // dims.count, every)
    follows[dims.count] = (1, every)
    # An int that is also a fixed size more likely stands for that.
    for index, links in dims.links.items():
        for dim, size in enumerate(values[index].sizes):
            if dim not in links:
                follows.pop(size, None)
    return {
        index: follows[value]
        for index, value in enumerate(values)
        if type(value) is int and value in follows and index not in varying
    }


def _tensor_class(tensor: Layout, links: token_dims.Links) -> tuple[object, ...]:
    return (
        tensor.dtype,
        tensor.device.type,
        [links.get(dim, size) for dim, size in enumerate(tensor.sizes)],
        tensor.stride_class(links) if 0 not in tensor.sizes else None,
        math.gcd(tensor.address, DIVISOR),
        tensor.requires_grad,
        tensor.is_pinned,
        (tensor.shares_with, tensor.shared_offset, tensor.same_as),
    )


def _varying_class(value: float) -> object:
    if isinstance(value, int):
        return value < 0, -(2**31) <= value < 2**31
    return (value > 0) - (value < 0) if math.isfinite(value) else "not finite"


def _hash(held: object) -> int:
    digest = hashlib.blake2b(repr(held).encode(errors="backslashreplace"), digest_size=6)
    return int.from_bytes(digest.digest())


def describe(
    args: Args, kwargs: Kwargs, options: Options, varying: frozenset[int] = frozenset()
) -> Call:
    """Reads no tensor's contents. `varying` has the leaves whose values change too often to be
    part of the class. Raises TypeError for an argument that cannot be sent to a trial."""
    named = named_leaves(args, kwargs, options.parameters)
    names, values = tuple(name for name, _ in named), [value for _, value in named]
    tensors = {i: value for i, value in enumerate(values) if isinstance(value, torch.Tensor)}
    for index, (name, value) in enumerate(named):
        if index not in tensors and not isinstance(value, _PLAIN):
            is_self = index == 0 and (name == "self" or isinstance(value, torch.nn.Module))
            raise TypeError(
                f"the argument {name} is of type {type(value).__qualname__}, which cannot be sent "
                "to a trial: expected tensors, numbers, strings, dtypes, devices, enums or None, "
                f"in any tuples, lists and dicts{_METHOD_HINT if is_self else ''}"
            )

    device = _device(list(tensors.values()))
    call_modes = torch_modes.current(device.type if device else "cpu")
    described = layouts(tensors, device) if device else {}
    # A call that cannot be tried has no layouts, and None in place of its tensors.
    values = [described.get(i) if i in tensors else value for i, value in enumerate(values)]
    dims = token_dims.find(names, values, device, options) if device else TokenDims((), {}, 0, 0)

    numeric = [index for index, value in enumerate(values) if type(value) in (int, float)]
    varying = varying.intersection(numeric)
    linked = _linked_ints(values, dims, varying)
    scalars = {i: values[i] for i in numeric if i not in linked and i not in varying}
    held = list(values)
    for index, tensor in described.items():
        held[index] = _tensor_class(tensor, dims.links.get(index, {}))
    for index in numeric:
        held[index] = linked.get(index, type(values[index]).__name__)
    for index, value in enumerate(values):
        if isinstance(value, torch.device):
            # Every rank names its own GPU.
            held[index] = ("device", value.type, value.index is None or value == device)
    # The token count bounds the last axis. The others are bounded too, or the class would hold
    # both many short sequences and a few long ones, whose costs and limits differ.
    bounds = [round_up(size) for size in dims.axes[:-1]]
    family = _hash((outline(args), outline(kwargs), held, bounds, tuple(call_modes)))
    rest = _hash((family, scalars, [(i, _varying_class(values[i])) for i in sorted(varying)]))

    width, dtype = 0, "other"
    for index, tensor in described.items():
        if tensor.device == device and (tensor.sizes or index == dims.main):
            if tensor.sizes and len(tensor.sizes) - 1 not in dims.links.get(index, {}):
                width = tensor.sizes[-1]
            dtype = _DTYPE_NAMES.get(tensor.dtype, "other")
            break
    needs_grad = call_modes.grad and any(tensor.requires_grad for tensor in tensors.values())
    keys = f"n={width} dtype={dtype} grad={'yes' if needs_grad else 'no'} args={rest}"
    described_args, described_kwargs = rebuild(args, kwargs, values)
    return Call(
        keys=f"m={dims.count} {keys}",
        class_keys=f"m={round_up(dims.count)} {keys}",
        text=text_of(names, values),
        tokens=dims.count,
        needs_grad=needs_grad,
        device=device,
        names=names,
        scalars=scalars,
        family=str(family),
        sizes=tuple((tensor.dtype, tensor.sizes) for tensor in described.values()),
        args=described_args,
        kwargs=described_kwargs,
        modes=call_modes,
        token_dims=dims,
        linked=linked,
        varying=varying,
    )


def with_exact_axes(call: Call) -> Call:
    """The call in a class of its own. The daemon knows only the token count, so it offers a proof
    that holds just for [6, 50] to a call with [5, 60] too. Such a proof notes its "axes"."""
    rest = _hash((call.class_keys, call.token_dims.axes))
    keys, class_keys = (
        f"{each.rpartition('=')[0]}={rest}" for each in (call.keys, call.class_keys)
    )
    return replace(call, keys=keys, class_keys=class_keys, has_exact_axes=True)


def is_covered(call: Call, notes: Mapping[str, Any]) -> bool:
    """Whether a proof for the call's token count, with these notes, holds for its axes too."""
    return tuple(notes.get("axes", call.token_dims.axes)) == call.token_dims.axes


def modes(call: Call) -> AbstractContextManager[None]:
    """Sets PyTorch's modes to those that the call was made in."""
    return torch_modes.applied(call.modes, call.device.type if call.device else "cpu")
