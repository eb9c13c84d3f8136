"""The settings of PyTorch that change what a kernel or its reference computes."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: torch.dtype | None
    deterministic: bool
    warn_only: bool
    matmul_precision: str
    cudnn_tf32: bool
    default_dtype: torch.dtype


def _precisions() -> tuple[str, bool]:
    # PyTorch has two interfaces for these. The older one raises once the newer has been used.
    try:
        matmul = torch.get_float32_matmul_precision()
    except RuntimeError:
        matmul = "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"
    try:
        return matmul, torch._C._get_cudnn_allow_tf32()
    except RuntimeError:
        return matmul, torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def current(device_type: str) -> Modes:
    is_autocast = torch.is_autocast_enabled(device_type)
    return Modes(
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_autocast_dtype(device_type) if is_autocast else None,
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        *_precisions(),
        torch.get_default_dtype(),
    )


def _set_for_process(modes: Modes) -> None:
    # torch.use_deterministic_algorithms imports Inductor, which takes seconds.
    torch._C._set_deterministic_algorithms(modes.deterministic, warn_only=modes.warn_only)
    if _precisions() != (modes.matmul_precision, modes.cudnn_tf32):
        torch.set_float32_matmul_precision(modes.matmul_precision)
        torch._C._set_cudnn_allow_tf32(modes.cudnn_tf32)
    torch.set_default_dtype(modes.default_dtype)


@contextlib.contextmanager
def applied(modes: Modes, device_type: str) -> Iterator[None]:
    before = current(device_type)
    _set_for_process(modes)
    try:
        with (
            torch.inference_mode(modes.inference),
            torch.set_grad_enabled(modes.grad),
            torch.autocast(device_type, modes.autocast, enabled=modes.autocast is not None),
        ):
            yield
    finally:
        _set_for_process(before)
