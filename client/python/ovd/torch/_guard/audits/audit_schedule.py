"""When an audit in the job can afford to run: the shim's budget of time, and the spare memory."""

import contextlib
import ctypes
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

from ovd.torch import _native

# How far an audit may go past the job's own peak: these bytes, or this share of it if that is more.
_GPU_SLACK_BYTES, _HOST_SLACK_BYTES, _SLACK_SHARE = 16 << 20, 128 << 20, 0.01


def _shim() -> ctypes.PyDLL:
    return _native.require().shim


def offer(class_name: bytes, calls: int) -> tuple[bool, int]:
    """Whether to audit this call, and how many to skip. See shim/audit_schedule.h."""
    skip = ctypes.c_uint32()
    return _shim().ovd_torch_offer_audit(class_name, calls, ctypes.byref(skip)), skip.value


def record(class_name: bytes, seconds: float) -> None:
    _shim().ovd_torch_record_audit(class_name, ctypes.c_double(seconds))


def cancel(class_name: bytes) -> None:
    _shim().ovd_torch_cancel_audit(class_name)


def totals() -> tuple[int, float]:
    """How many audits `audit: auto` has held, native ones too, and the seconds they took."""
    seconds = ctypes.c_double()
    return _shim().ovd_torch_audit_totals(ctypes.byref(seconds)), seconds.value


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Inside it, asking about an event cannot spoil a graph that another thread is capturing."""
    _shim().ovd_torch_relax_capture(True)
    try:
        yield
    finally:
        _shim().ovd_torch_relax_capture(False)


def memory_bytes(device: torch.device) -> tuple[int, int]:
    """What the job uses now, and its peak."""
    if device.type == "cuda":
        allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
        return allocated["current"], allocated["peak"]
    used = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return used, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def spare_bytes(device: torch.device, coming: float) -> int:
    """What can be taken without a noticeable rise in the job's peak, once it has taken `coming`."""
    used, peak = memory_bytes(device)
    slack = _GPU_SLACK_BYTES if device.type == "cuda" else _HOST_SLACK_BYTES
    return int(max(peak - used - coming, slack, peak * _SLACK_SHARE))
