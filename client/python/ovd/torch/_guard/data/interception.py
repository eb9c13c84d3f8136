"""Redirects the tensors that a kernel's Python code allocates."""

from collections.abc import Callable
from typing import Any

import torch

from ovd.torch._guard.calls.arguments import leaves
from ovd.torch._guard.data.dispatch_mode import DispatchMode
from ovd.torch._guard.records import Args, Kwargs

# Takes a meta tensor, a device and the op's name. Returns None to leave the tensor to PyTorch.
Allocate = Callable[[torch.Tensor, torch.device, str], torch.Tensor | None]

# Each factory, the one that gives the same layout without values, and the value. A "full" one has
# its value as its last positional argument.
_FACTORIES: dict[str, tuple[str, int | str | None]] = {
    "empty.memory_format": ("empty", None),
    "empty_strided": ("empty_strided", None),
    "empty_like": ("empty_like", None),
    "new_empty": ("new_empty", None),
    "new_empty_strided": ("new_empty_strided", None),
    "zeros": ("empty", 0),
    "zeros_like": ("empty_like", 0),
    "new_zeros": ("new_empty", 0),
    "ones": ("empty", 1),
    "ones_like": ("empty_like", 1),
    "new_ones": ("new_empty", 1),
    "full": ("empty", "full"),
    "full_like": ("empty_like", "full"),
    "new_full": ("new_empty", "full"),
    "clone": ("empty_like", "copy"),
}


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _call_with_resizing(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Fenced memory cannot grow, so a tensor that must is moved to PyTorch's memory."""
    written = args[:1] if op.name().startswith("aten::resize") else kwargs.values()
    layouts = [
        (tensor, tensor.storage_offset(), tensor.shape, tensor.stride())
        for tensor in written
        if isinstance(tensor, torch.Tensor) and _is_plain(tensor)
    ]
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if "not resizable" not in str(error):
            raise
    for tensor, offset, sizes, strides in layouts:
        moved = tensor.untyped_storage().clone()  # type: ignore[no-untyped-call]
        tensor.set_(moved, offset, sizes, strides)
    return op(*args, **kwargs)


class Interception(DispatchMode):
    """Autograd carries the mode to the thread of a backward pass that starts within it."""

    def __init__(self, allocate: Allocate) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._allocate = allocate

    def _make(self, name: str, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
        factory, value = _FACTORIES[name]
        like = args[0] if isinstance(args[0], torch.Tensor) else None
        if kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
            return None
        if like is not None and not _is_plain(like):
            return None
        device = kwargs.get("device") or (torch.device("cpu") if like is None else like.device)
        options = {**kwargs, "device": torch.device("meta")}
        if name == "full" and options.get("dtype") is None:
            options["dtype"] = torch.tensor(args[-1]).dtype
        shape_args = args[:-1] if value == "full" else args
        meta = getattr(torch.ops.aten, factory)(*shape_args, **options)
        tensor = self._allocate(meta, device, name.partition(".")[0])
        if tensor is None or value is None:
            return tensor
        if value == "copy":
            return tensor.copy_(args[0])
        return tensor.zero_() if value == 0 else tensor.fill_(args[-1] if value == "full" else 1)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if types or not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        namespace, _, name = func._name.partition("::")
        if namespace == "aten":
            if name in _FACTORIES and (tensor := self._make(name, args, kwargs)) is not None:
                return tensor
            if name.startswith("resize") or (kwargs and func._schema.is_mutable):
                return _call_with_resizing(func, args, kwargs)
            return func(*args, **kwargs)
        # The mode is off while it handles an op, but a custom op allocates inside itself.
        tensors = [value for value in leaves(args, kwargs) if isinstance(value, torch.Tensor)]
        if not tensors or not all(_is_plain(t) and (t.is_cuda or t.is_cpu) for t in tensors):
            return func(*args, **kwargs)
        keys = torch._C.DispatchKey
        key = keys.CUDA if any(tensor.is_cuda for tensor in tensors) else keys.CPU
        with self:
            return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
