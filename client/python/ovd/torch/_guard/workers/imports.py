"""What the fork server imports ahead of its workers, which must still be able to start CUDA."""

import contextlib
import ctypes
import importlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator

# PyTorch imports these at the first gradient, dispatch mode or compile. That takes seconds.
COMMON = (
    "torch.fx.experimental.symbolic_shapes",
    "torch._dynamo",
    "torch._inductor.config",
    "triton",
    "triton.language",
    "triton.testing",
)
_CUDA_ERROR_NOT_INITIALIZED = 3
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def has_started_cuda() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(
        driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED
    )


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


@contextlib.contextmanager
def _asking_nvml() -> Iterator[None]:
    """Many modules call torch.cuda.is_available(), which otherwise starts CUDA."""
    before = os.environ.get(_NVML_CHECK)
    os.environ[_NVML_CHECK] = "1"
    try:
        yield
    finally:
        os.environ.pop(_NVML_CHECK, None)
        if before is not None:
            os.environ[_NVML_CHECK] = before


def import_all(modules: Iterable[str]) -> None:
    """Ignores failures. A module that matters fails again when the kernel is loaded."""
    with _asking_nvml():
        for module in modules:
            with contextlib.suppress(Exception):
                importlib.import_module(module)


def try_in_worker(modules: Iterable[str]) -> list[str]:
    """Imports the modules, and returns those that the server may import too."""
    harmless = []
    for module in [module for module in modules if module not in sys.modules]:
        import_all([module])
        if not (has_started_cuda() or threading.active_count() > 1 or _has_children()):
            harmless.append(module)
    return harmless
