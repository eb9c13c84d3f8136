"""
Keeps workers from taking memory that the job needs.

A worker may always have a CUDA context and a little more. For the rest it must hold the *gate*: a
slot in a page that it shares with the job. Whenever the job's allocator is about to take more of
the GPU, shim/memory_gate.cpp first kills the holders.
"""

import contextlib
import fcntl
import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator

import torch

from ovd.torch import _native
from ovd.torch._guard.workers import procfs
from ovd.torch._guard.workers.messages import Request, Task

# The 8-byte words of the page, as in struct MemoryGate. A slot has a pid, and then `needs_wait`.
_LAST_MISS_NS, _WAITERS, _TRIAL_SLOT, _ISOLATED_SLOT, _WORDS = 0, 1, 2, 4, 6

# What a worker may reserve without the gate, and where PyTorch's allocator stops it if it takes
# more than it reserved. With a context, the two together stay under 1 GiB.
_UNGATED_BYTES, _UNGATED_CACHE_BYTES = 128 << 20, 256 << 20
# What a worker may itself have taken by the time that it asks for the gate.
_OWN_GROWTH_BYTES = 384 << 20
# The share of the free memory that a worker may take while the job runs, and while it waits.
_SHARE, _WAITING_SHARE = 0.5, 0.85
# How long the job must have gone without a new allocation. The first doubles with each eviction.
_QUIET_S, _WAITING_QUIET_S = 0.5, 0.05
_MAX_WAIT_FOR_QUIET_S = 10.0


def _read(page: int, word: int) -> int:
    return int.from_bytes(os.pread(page, 8, 8 * word), sys.byteorder)


def _write(page: int, word: int, value: int) -> None:
    os.pwrite(page, value.to_bytes(8, sys.byteorder), 8 * word)


def _slot(request: Request) -> int:
    return _ISOLATED_SLOT if request.isolated else _TRIAL_SLOT


def vacate(page: int, request: Request) -> None:
    """Says that the request's worker has given its memory back."""
    _write(page, _slot(request), 0)


class Gate:
    """The job's side."""

    def __init__(self) -> None:
        self.page = os.memfd_create("ovd-memory-gate")
        os.ftruncate(self.page, 8 * _WORDS)
        self._lock = threading.RLock()
        self._shim = _native.require().shim
        self._has_hook = bool(self._shim.ovd_torch_watch_memory_gate(self.page))

    def evicts(self) -> bool:
        """Only PyTorch's own caching allocator calls the shim's hook."""
        is_caching = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"
        return self._has_hook and is_caching and torch.cuda.get_allocator_backend() == "native"

    def _add_waiters(self, count: int) -> int:
        with self._lock:
            waiters = _read(self.page, _WAITERS) + count
            _write(self.page, _WAITERS, waiters)
        return waiters

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """The job allocates nothing in this block, so a worker may take more until it ends."""
        self._add_waiters(1)
        try:
            yield
        finally:
            if not self._add_waiters(-1):
                self._shim.ovd_torch_end_memory_wait()


@functools.cache
def gate() -> Gate:
    """This process's. Raises OSError or RuntimeError."""
    return Gate()


def _drop_parents_gate() -> None:
    if gate.cache_info().currsize:
        os.close(gate().page)
        gate.cache_clear()


os.register_at_fork(after_in_child=_drop_parents_gate)


class HostAllowance:
    """The memory that a worker may use for one task on the CPU."""

    def __init__(self, task: Task) -> None:
        share = _WAITING_SHARE if task.request.job_waits else _SHARE
        self.limit = _within_policy(task, share * procfs.available_bytes())
        self.host_bytes = 0

    def reserve(self, size: int) -> bool:
        if size <= self.limit:
            self.host_bytes = max(self.host_bytes, size)
        return size <= self.limit

    def release(self) -> bool:
        return True


def _within_policy(task: Task, size: float) -> int:
    policy = 0 if task.request.isolated else task.settings.trial_memory_bytes
    return min(int(size), policy or sys.maxsize)


class GpuAllowance:
    """The same on a GPU. This starts CUDA, and raises MemoryError if the job has no room for it."""

    host_bytes = 0

    def __init__(self, task: Task, page: int) -> None:
        self._task, self._page, self._slot = task, page, _slot(task.request)
        self._is_held = self._needs_wait = False
        if task.shares_gpu and not self._take(needs_wait=not task.request.job_evicts):
            raise MemoryError("the job may need the memory that a second worker would take")
        torch.cuda.set_device(task.request.gpu)
        self._free, self._total = torch.cuda.mem_get_info()
        self._cap_allocator(_UNGATED_CACHE_BYTES)

    @property
    def limit(self) -> int:
        return self._limit(self._job_waits())

    def reserve(self, size: int) -> bool:
        """PyTorch's allocator then refuses more, so a wrong estimate costs the job nothing."""
        if size > self.limit:
            return False
        # Taking the gate measures the free memory again.
        if size > _UNGATED_BYTES and not (
            self._hold(size > self._limit(False)) and size <= self.limit
        ):
            return False
        self._cap_allocator(max(size, _UNGATED_CACHE_BYTES))
        return True

    def release(self) -> bool:
        """False if only the worker's exit can give back what it holds."""
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            # A trial can pass and yet have faulted, on inputs that may have been invalid.
            return False
        if not self._is_held:
            return True
        gc.collect()
        torch.cuda.empty_cache()
        if self._task.shares_gpu or torch.cuda.memory_reserved() > _UNGATED_CACHE_BYTES:
            return False
        self._drop()
        return True

    def _job_waits(self) -> bool:
        return _read(self._page, _WAITERS) > 0

    def _limit(self, job_waits: bool) -> int:
        share = _WAITING_SHARE if job_waits else _SHARE if self._task.request.job_evicts else 0
        return _within_policy(self._task, max(min(_UNGATED_BYTES, self._free), share * self._free))

    def _cap_allocator(self, size: int) -> None:
        torch.cuda.set_per_process_memory_fraction(min(size / self._total, 1.0))

    def _hold(self, needs_wait: bool) -> bool:
        if not self._is_held:
            if not self._take(needs_wait or not self._task.request.job_evicts):
                return False
            # The job may have grown while this worker waited for the gate.
            self._free = min(self._free, torch.cuda.mem_get_info()[0] + _OWN_GROWTH_BYTES)
        elif needs_wait and not self._needs_wait:
            _write(self._page, self._slot + 1, 1)
            self._needs_wait = self._job_waits()
            if not self._needs_wait:
                _write(self._page, self._slot + 1, 0)
                return False
        return True

    def _is_quiet(self) -> bool:
        needed_s = _WAITING_QUIET_S if self._job_waits() else _QUIET_S * 2**self._task.interruptions
        return time.monotonic() - _read(self._page, _LAST_MISS_NS) / 1e9 >= needed_s

    def _take(self, needs_wait: bool) -> bool:
        deadline = time.monotonic() + _MAX_WAIT_FOR_QUIET_S
        while time.monotonic() < deadline and (self._job_waits() or not needs_wait):
            if self._is_quiet():
                # The lock shows the job that the pid is still this worker's.
                fcntl.lockf(self._page, fcntl.LOCK_EX, 1, 8 * self._slot)
                _write(self._page, self._slot + 1, needs_wait)
                _write(self._page, self._slot, os.getpid())
                # Each side writes its word and then reads the other's, so one sees the other.
                if self._is_quiet() and (self._job_waits() or not needs_wait):
                    self._is_held, self._needs_wait = True, needs_wait
                    return True
                self._drop()
            time.sleep(0.01)
        return False

    def _drop(self) -> None:
        vacate(self._page, self._task.request)
        fcntl.lockf(self._page, fcntl.LOCK_UN, 1, 8 * self._slot)
        self._is_held = self._needs_wait = False


Allowance = HostAllowance | GpuAllowance
