"""Loads the C++ shim on first use, and wraps the functions that it exports."""

import ctypes
import multiprocessing.util
import os
import subprocess
import threading
import time

import torch

from ovd import _core
from ovd.torch import _build

# After a probe has found no daemon, the next waits this long, since a frozen daemon makes it slow.
_PROBE_RETRY_S = 60
_YEAR_S = 365 * 24 * 3600


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # type: ignore[untyped-decorator]
def _warn_from_shim(message: bytes) -> None:
    _core.warn(message.decode(errors="replace"))


class Native:
    """The loaded shim, with the process's one client. Its methods call shim/session.cpp."""

    def __init__(self) -> None:
        _core.load_libovd()
        # PyDLL keeps the GIL, so that no two of these calls overlap.
        self.shim = ctypes.PyDLL(str(_build.shim()))
        self.shim.ovd_torch_connect.restype = ctypes.c_void_p
        self.shim.ovd_torch_tallies.restype = ctypes.c_char_p
        self.shim.ovd_torch_probe.restype = ctypes.c_bool
        self.shim.ovd_torch_end_warming.restype = ctypes.c_int64
        self.shim.ovd_torch_spend_warming.restype = ctypes.c_int64
        self.shim.ovd_torch_new_guard_function.restype = ctypes.py_object
        self.shim.ovd_torch_new_watch_function.restype = ctypes.py_object
        self.shim.ovd_torch_offer_audit.restype = ctypes.c_bool
        self.shim.ovd_torch_audit_totals.restype = ctypes.c_uint64
        self._describe_layouts()
        self.connect(None)
        self._report_faults_at_exit()
        # A finalizer runs only in the process that made it, so each child needs its own.
        # multiprocessing discards those made during its fork, hence the second hook.
        os.register_at_fork(after_in_child=self._report_faults_at_exit)
        multiprocessing.util.register_after_fork(self, Native._report_faults_at_exit)
        os.register_at_fork(after_in_child=self.reset_tallies)

    def _describe_layouts(self) -> None:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            sample = torch.empty(0, device="cpu")
            impl = ctypes.c_void_p(sample._cdata)
        objects = (sample, (sample,), impl, torch.nn.Parameter, torch.Size)
        self.shim.ovd_torch_learn_layouts(*map(ctypes.py_object, objects), ctypes.byref(impl))

    def _report_faults_at_exit(self) -> None:
        """Uses a finalizer, which unlike atexit also runs in multiprocessing's workers."""
        multiprocessing.util.Finalize(None, self.shim.ovd_torch_report_faults, exitpriority=0)

    def connect(self, socket: str | os.PathLike[str] | None) -> None:
        path = None if socket is None else os.fsencode(os.path.abspath(socket))
        client = self.shim.ovd_torch_connect(path, _warn_from_shim)
        if not client:
            raise ValueError(_core.last_error())
        self.client, self.socket = _core.Client(client), path
        self._next_probes: dict[str, float] = {}
        self._found: dict[str, bool] = {}

    def has_daemon(self, backend: str) -> bool:
        """
        Whether a daemon with this back end answers. In a backward pass it repeats its last answer,
        so that a recomputation which is traced again gets the same graph.
        """
        if backend in self._found and torch._C._current_graph_task_id() >= 0:
            return self._found[backend]
        if time.monotonic() >= self._next_probes.get(backend, 0):
            self._found[backend] = self.shim.ovd_torch_probe(self.socket, backend.encode())
            if not self._found[backend]:
                self._next_probes[backend] = time.monotonic() + _PROBE_RETRY_S
        return self._found[backend]

    def set_hooks(self, enabled: bool) -> None:
        self.shim.ovd_torch_set_hooks(enabled)

    def tallies(self) -> list[list[str]]:
        return [line.split("\t") for line in self.shim.ovd_torch_tallies().decode().splitlines()]

    def reset_tallies(self) -> None:
        self.shim.ovd_torch_reset_tallies()

    def begin_warming(self, timeout_s: float) -> None:
        self.shim.ovd_torch_begin_warming(ctypes.c_int64(round(min(timeout_s, _YEAR_S) * 1e6)))

    def spend_warming(self, waited_s: float = 0) -> float:
        """Counts a wait against the time of warm(), and returns the seconds that are left."""
        left_us: int = self.shim.ovd_torch_spend_warming(ctypes.c_int64(round(waited_s * 1e6)))
        return left_us / 1e6

    def end_warming(self) -> tuple[float, bool]:
        """Returns the seconds left, and whether each call since begin_warming had its verdict."""
        complete = ctypes.c_bool()
        return self.shim.ovd_torch_end_warming(ctypes.byref(complete)) / 1e6, complete.value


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
    """If the shim cannot be loaded, warns once and returns None. The job runs without ovd."""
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
                _core.warn(_problem)
    return _native


def require() -> Native:
    if native := load():
        return native
    raise RuntimeError(_problem)


def for_call() -> Native | None:
    """For a call that has stock code to run if this returns None."""
    return _native or load()
