"""Loads the C++ shim on first use, and wraps the functions that it exports."""

import contextlib
import ctypes
import multiprocessing.util
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator

import torch

from ovd import _connection, _core
from ovd.torch import _build

_YEAR_S = 365 * 24 * 3600


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # type: ignore[untyped-decorator]
def _warn_from_shim(message: bytes) -> None:
    _core.warn(message.decode(errors="replace"))


class Native:
    """The loaded shim, with the process's one client. Its methods call shim/session.cpp."""

    def __init__(self) -> None:
        self.client, self.is_enabled = _connection.client(), not _core.is_disabled()
        # PyDLL keeps the GIL, so that no two of these calls overlap.
        self.shim = ctypes.PyDLL(str(_build.shim()))
        self.shim.ovd_torch_tallies.restype = ctypes.c_char_p
        self.shim.ovd_torch_end_warming.restype = ctypes.c_int64
        self.shim.ovd_torch_spend_warming.restype = ctypes.c_int64
        self.shim.ovd_torch_new_guard_function.restype = ctypes.py_object
        self.shim.ovd_torch_new_watch_function.restype = ctypes.py_object
        self.shim.ovd_torch_new_direct_call.restype = ctypes.py_object
        self.shim.ovd_torch_offer_audit.restype = ctypes.c_bool
        self.shim.ovd_torch_audit_totals.restype = ctypes.c_uint64
        self._describe_layouts()
        self._use_client()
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
        previous, self.client = self.client, _connection.switch(socket)
        self._use_client()
        previous.close()

    def _use_client(self) -> None:
        self.shim.ovd_torch_use_client(ctypes.c_void_p(self.client.address), _warn_from_shim)
        self.socket = _connection.named_socket()
        if not self.is_enabled:
            self.shim.ovd_torch_never_warn_of_no_daemon()

    def set_hooks(self, enabled: bool) -> None:
        self.shim.ovd_torch_set_hooks(enabled)

    def tallies(self) -> list[list[str]]:
        lines = self.shim.ovd_torch_tallies().splitlines()
        return [line.decode(errors="replace").split("\t", 5) for line in lines]

    def reset_tallies(self) -> None:
        self.shim.ovd_torch_reset_tallies()

    @contextlib.contextmanager
    def progress(self, awaited: str) -> Iterator[Callable[[], None]]:
        """For a wait for trials. Call the function now and then, to show the wait on a terminal."""
        name, began = awaited.encode(errors="replace"), time.monotonic()
        try:
            yield lambda: self.shim.ovd_torch_show_progress(
                name, ctypes.c_double(time.monotonic() - began)
            )
        finally:
            self.shim.ovd_torch_clear_progress()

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


def problem() -> str:
    """Why the shim could not be loaded, if it could not."""
    return _problem


def why_unavailable() -> str:
    """A clause for when load() has returned None."""
    return "ovd's shim could not be loaded" if _problem else "OVD_DISABLE is set"


def _load(complain: Callable[[str], None]) -> Native | None:
    global _native, _problem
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
                complain(_problem)
    return _native


def load(complain: Callable[[str], None] = _core.warn) -> Native | None:
    """
    Waits for the shim to be compiled. Returns None if the job is to run without ovd: under
    OVD_DISABLE, or if the shim cannot be loaded, of which this complains once.
    """
    if _native and _native.is_enabled:
        return _native
    return None if _problem or _core.is_disabled() else _load(complain)


def require() -> Native:
    """For ovd's own ops, which work under OVD_DISABLE too, as they do with no daemon."""
    if native := _native or _load(_core.warn):
        return native
    raise RuntimeError(_problem)
