"""libovd and the shim, loaded on first use."""

import ctypes
import multiprocessing.util
import os
import subprocess
import sys
import threading
import time
import warnings

import torch

from ovd.torch import _build

ERR_TIMEOUT = -7
ERR_NO_DAEMON = -12

# A frozen daemon costs a wait, so a probe that finds none is not repeated for this long.
_PROBE_REST_S = 60
_YEAR_S = 365 * 24 * 3600


def _warn(message: str) -> None:
    """Even where warnings are errors, trouble with ovd must not cost the job."""
    try:
        warnings.warn(message, stacklevel=3)
    except Warning:
        print(message, file=sys.stderr)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # type: ignore[untyped-decorator]
def _warn_from_shim(message: bytes) -> None:
    _warn(message.decode(errors="replace"))


class Native:
    """The process's client. Its methods are those of ovd.h and of shim/session.cpp."""

    def __init__(self) -> None:
        self._lib = ctypes.CDLL(str(_build.LIBOVD))
        self._lib.ovd_last_error.restype = ctypes.c_char_p
        self._lib.ovd_list_choices.restype = ctypes.c_size_t
        # PyDLL keeps the GIL, so that no two of these calls overlap.
        self._shim = ctypes.PyDLL(str(_build.shim()))
        self._shim.ovd_torch_connect.restype = ctypes.c_void_p
        self._shim.ovd_torch_tallies.restype = ctypes.c_char_p
        self._shim.ovd_torch_probe.restype = ctypes.c_bool
        self._shim.ovd_torch_end_warming.restype = ctypes.c_int64
        self.connect(None)
        self._report_faults_at_exit()
        # A finalizer is for one process, and multiprocessing forgets those made during its fork.
        os.register_at_fork(after_in_child=self._report_faults_at_exit)
        multiprocessing.util.register_after_fork(self, Native._report_faults_at_exit)
        os.register_at_fork(after_in_child=self.reset_tallies)

    def _report_faults_at_exit(self) -> None:
        """Unlike atexit, this also runs in multiprocessing's forked workers."""
        multiprocessing.util.Finalize(None, self._shim.ovd_torch_report_faults, exitpriority=0)

    def last_error(self) -> str:
        return os.fsdecode(self._lib.ovd_last_error())

    def connect(self, socket: str | os.PathLike[str] | None) -> None:
        path = None if socket is None else os.fsencode(os.path.abspath(socket))
        client = self._shim.ovd_torch_connect(path, _warn_from_shim)
        if not client:
            raise ValueError(self.last_error())
        self._client, self._path = ctypes.c_void_p(client), path
        self._next_probes: dict[str, float] = {}
        self._found: dict[str, bool] = {}

    def has_daemon(self, backend: str) -> bool:
        """A recomputation may be traced anew, so in a backward pass the last answer stands."""
        if backend in self._found and torch._C._current_graph_task_id() >= 0:
            return self._found[backend]
        if time.monotonic() >= self._next_probes.get(backend, 0):
            self._found[backend] = self._shim.ovd_torch_probe(self._path, backend.encode())
            if not self._found[backend]:
                self._next_probes[backend] = time.monotonic() + _PROBE_REST_S
        return self._found[backend]

    def set_hooks(self, enabled: bool) -> None:
        self._shim.ovd_torch_set_hooks(enabled)

    def tallies(self) -> list[list[str]]:
        return [line.split("\t") for line in self._shim.ovd_torch_tallies().decode().splitlines()]

    def reset_tallies(self) -> None:
        self._shim.ovd_torch_reset_tallies()

    def begin_warming(self, timeout_s: float) -> None:
        self._shim.ovd_torch_begin_warming(ctypes.c_int64(round(min(timeout_s, _YEAR_S) * 1e6)))

    def end_warming(self) -> tuple[float, bool]:
        """The time that is left, and whether each call since begin_warming had its verdict."""
        settled = ctypes.c_bool()
        return self._shim.ovd_torch_end_warming(ctypes.byref(settled)) / 1e6, settled.value

    def await_verdicts(self, timeout_ms: int) -> int:
        return int(self._lib.ovd_await_verdicts(self._client, timeout_ms))

    def freeze(self) -> None:
        self._lib.ovd_freeze(self._client)

    def choices(self) -> list[str]:
        text = ctypes.create_string_buffer(1)
        while (
            length := self._lib.ovd_list_choices(self._client, text, ctypes.c_size_t(len(text)))
        ) >= len(text):
            text = ctypes.create_string_buffer(length + 1)
        return text.value.decode().splitlines()


_lock = threading.Lock()
_native: Native | None = None
_problem = ""


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def loaded() -> Native | None:
    return _native


def load() -> Native | None:
    """None, after one warning, if the shim cannot be had. The job then goes on without ovd."""
    global _native, _problem
    if _native or _problem:
        return _native
    with _lock:
        if not _native and not _problem:
            try:
                _native = Native()
            except ValueError as error:
                _problem = f"ovd cannot use $OVD_SOCKET: {error}"
            except (OSError, subprocess.SubprocessError) as error:
                _problem = (
                    f"ovd cannot start its PyTorch shim: {error}\nIt needs a C++ compiler ($CXX, "
                    "else c++) and a folder to write to ($OVD_CACHE, else ~/.cache/ovd)."
                )
            if _problem:
                _warn(_problem)
    return _native


def require() -> Native:
    if native := load():
        return native
    raise RuntimeError(_problem)
