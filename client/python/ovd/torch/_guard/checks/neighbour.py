"""Work on a second stream, which changes the order that a kernel's blocks and warps run in."""

import contextlib
from collections.abc import Iterator

import torch

# Each launch leaves a kernel some of the GPU, and together they outlast its launch from Python.
_ROWS, _COLUMNS, _LAUNCHES = 96, 1 << 16, 24


class Neighbour:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(self._stream):
            self._data = torch.ones(_ROWS, _COLUMNS, dtype=torch.float32, device=device)

    @contextlib.contextmanager
    def busy(self, _: str) -> Iterator[None]:
        with torch.cuda.stream(self._stream):
            for _launch in range(_LAUNCHES):
                self._data.cumsum_(1)
        yield
