"""What a function needs and does on the way to its result: memory, and types of intermediates."""

import contextlib
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ovd.torch._guard.checks.passes import flatten
from ovd.torch._guard.data.dispatch_mode import DispatchMode

_PRODUCTS = ("mm", "matmul", "linear", "convolution", "attention")
_SELECTING = re.compile(
    r"relu|clamp|clip|hard|threshold|shrink|where|masked_fill|(?<!soft)max|min|topk|sort|median"
    r"|sign|nan|vector_norm|^aten::[gl][te]_?(\.|$)|^(?!aten::)"
)


class Trace(DispatchMode):
    """Watches PyTorch's ops."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtypes: set[torch.dtype] = set()
        self.has_products = False
        # Whether an op chooses among values, or may. A GPU's way of doing that drops NaNs.
        self.selects = False
        self.peak_bytes = 0
        self._live: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.has_products |= any(word in func.__name__ for word in _PRODUCTS)
        self.selects |= bool(_SELECTING.search(func.name()))
        given = {id(storage) for storage in self._storages((args, kwargs))}
        for storage in self._storages(result):
            if id(storage) not in given and id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage), None)
        self.peak_bytes = max(self.peak_bytes, sum(self._live.values()))
        return result

    def _storages(self, value: object) -> Iterator[torch.UntypedStorage]:
        for _, leaf in flatten(value):
            if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
                self.dtypes.add(leaf.dtype)
                yield leaf.untyped_storage()


@dataclass
class Peak:
    bytes: int = 0


@contextlib.contextmanager
def peak_memory(device: torch.device) -> Iterator[Peak]:
    """The most that the block's tensors take at once."""
    peak = Peak()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - before
    else:
        with Trace() as trace:
            yield peak
        peak.bytes = trace.peak_bytes
