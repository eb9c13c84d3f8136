"""The first fixed part of a reproduction script, which repro.py copies. It must not import ovd."""

import base64
import ctypes
import marshal
import mmap
import types
from typing import Any

import torch

BAND = 4096  # bytes on each side of a tensor, which no kernel may write
POISON = 0xFF  # a NaN in every float type
bands: list[torch.Tensor] = []
# With "end" or "start", that side of a tensor has no band. On the CPU, touching it is a crash.
placement = ["between"]
first_seed = [0]


def allocate(size: int, device: torch.device, skew: int = 0) -> torch.Tensor:
    """Poisoned bytes between two bands."""
    before = skew + (0 if placement[0] == "start" else BAND)
    after = -(skew + size) % 16 if placement[0] == "end" else BAND
    length = before + size + after
    if device.type == "cpu" and placement[0] != "between":
        page = mmap.PAGESIZE
        inner = -(-length // page) * page
        whole = torch.frombuffer(mmap.mmap(-1, inner + 2 * page), dtype=torch.uint8)
        for fence in (0, page + inner):
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.data_ptr() + fence), page, 0)
        block = whole[page + (inner - length if placement[0] == "end" else 0) :][:length]
    else:
        block = torch.full((length,), POISON, dtype=torch.uint8, device=device)
    block.fill_(POISON)
    bands.extend((block[:before], block[before + size :]))
    return block[before : before + size]


def view(memory: torch.Tensor, dtype: torch.dtype, sizes: Any, strides: Any, at: int = 0) -> Any:
    """A tensor that starts `at` bytes into the memory."""
    offset = (memory.storage_offset() + at) // dtype.itemsize
    blank = torch.tensor([], dtype=dtype, device=memory.device)
    return blank.set_(memory.untyped_storage(), offset, sizes, strides)


def empty(dtype: torch.dtype, sizes: Any, strides: Any, device: Any, skew: int = 0) -> Any:
    last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    size = 0 if 0 in sizes else (last + 1) * dtype.itemsize
    return view(allocate(size, torch.device(device), skew), dtype, sizes, strides)


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """A view with one of each element that a stride of 0 repeats."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def fill(tensor: Any, kind: str, a: float, b: float, seed: int, rows: Any = ()) -> Any:
    """Draws values: a and b are their bounds, or for "normal" their mean and deviation."""
    target = unexpanded(tensor if tensor.dim() else tensor[None])
    generator = torch.Generator().manual_seed(first_seed[0] + seed)
    count = min(target.numel(), 1_048_583)
    if kind == "normal":
        values = torch.randn(count, generator=generator) * b + a
    elif kind in ("rising", "shuffled"):
        values = torch.linspace(a, b, count, dtype=torch.float64).round()
        values = values if kind == "rising" else values[torch.randperm(count, generator=generator)]
    elif kind == "marked":
        values = torch.randint(int(b) + 1, (count,), generator=generator)
        values[::5] = a
    elif tensor.is_floating_point() or tensor.is_complex():
        values = (
            torch.rand(count, generator=generator) * (b - a) + a if a != b else torch.tensor([a])
        )
    else:
        values = torch.randint(int(a), int(b) + 1, (count,), generator=generator)
    values = values.to(tensor.device, tensor.dtype)
    values = values.repeat(-(-target.numel() // max(len(values), 1)))[: target.numel()]
    target.copy_(values.view(target.shape))
    if kind == "twice":
        half = target.shape[-1] // 2
        target[..., half:] = target[..., :half].clone()
    dim = max(range(target.dim() - 1), key=target.size, default=0)
    for first, factor in enumerate(rows):
        target.movedim(dim, 0)[first::4] *= factor
    return tensor


def widened(tensor: torch.Tensor) -> torch.Tensor:
    wider = {
        torch.float16: torch.float32,
        torch.bfloat16: torch.float32,
        torch.float32: torch.double,
    }
    return tensor.to(wider.get(tensor.dtype, tensor.dtype))


def restore(cls: Any, attributes: dict[str, Any]) -> Any:
    """An object with these attributes."""
    made = cls.__new__(cls)
    if isinstance(made, torch.nn.Module):
        torch.nn.Module.__init__(made)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def from_code(data: str, variables: dict[str, Any], defaults: Any, keyword_defaults: Any) -> Any:
    """A function for which there was no source."""
    code = marshal.loads(base64.b64decode(data))
    closure = tuple(types.CellType(variables.get(name)) for name in code.co_freevars)
    function = types.FunctionType(code, variables, None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    variables.setdefault(code.co_name, function)
    return function
