"""libovd for the shim of any framework. This module must import no framework."""

import contextlib
import ctypes
import functools
import hashlib
import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

PACKAGE = Path(__file__).parent
LIBOVD = PACKAGE / "lib/libovd.so.1"

# From enum ovd_error.
_ERR_TIMEOUT = -7
_ERR_NO_DAEMON = -12

# A long wait is made of waits of this length, so that Python can handle Ctrl-C between them.
_SLICE_S = 2.0
_PAUSE_S = 0.05
# With no more time than this, libovd asks for each verdict and waits for none.
_ASK_ONLY_MS = 500
_CONNECT_TIMEOUT_MS = 2000


def is_disabled() -> bool:
    """ovd-run reads the variable in the same way."""
    return os.environ.get("OVD_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


def say(text: str) -> None:
    """Writes it to stderr at one go, so that ranks do not mix their lines. Never raises."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if sys.stderr and sys.stderr is sys.__stderr__:
            # Text that failed would stay in Python's buffer, and change the job's exit status.
            os.write(2, f"{text}\n".encode(errors="backslashreplace"))
        else:
            sys.stderr.write(f"{text}\n")


def warn(message: str) -> None:
    """Never raises. Even where warnings are errors, trouble with ovd must not end the job."""
    try:
        warnings.warn(message, stacklevel=3)
    except Warning:
        say(message)


@functools.cache
def load_libovd() -> ctypes.CDLL:
    """Raises OSError. A shim that links libovd finds it only if this has been called first."""
    library = ctypes.CDLL(str(LIBOVD))
    library.ovd_last_error.restype = ctypes.c_char_p
    library.ovd_backend.restype = ctypes.c_char_p
    library.ovd_list_choices.restype = ctypes.c_size_t
    return library


def last_error() -> str:
    return os.fsdecode(load_libovd().ovd_last_error())


class Client:
    """An ovd_client, given by its address."""

    def __init__(self, address: int) -> None:
        self.address = address
        self._lib, self._client = load_libovd(), ctypes.c_void_p(address)

    def connect(self) -> bool:
        return not self._lib.ovd_ensure_connected(self._client, _CONNECT_TIMEOUT_MS)

    def close(self) -> None:
        self._lib.ovd_close(self._client)

    def backend(self) -> str | None:
        name: bytes | None = self._lib.ovd_backend(self._client)
        return name.decode() if name else None

    def await_verdicts(self, timeout_s: float, while_waiting: Callable[[], None]) -> bool:
        """Waits for a verdict on each shape met so far. False at the timeout, or with no daemon."""
        deadline = time.monotonic() + timeout_s
        while True:
            timeout_ms = max(1, round(min(deadline - time.monotonic(), _SLICE_S) * 1000))
            status: int = self._lib.ovd_await_verdicts(self._client, timeout_ms)
            if status not in (0, _ERR_TIMEOUT, _ERR_NO_DAEMON):
                raise RuntimeError(f"ovd: {last_error()}")
            if status != _ERR_TIMEOUT or deadline - time.monotonic() < 2 * _PAUSE_S:
                return status == 0
            while_waiting()
            time.sleep(_PAUSE_S)

    def freeze(self) -> None:
        self._lib.ovd_freeze(self._client)

    def choices(self) -> list[str]:
        """The lines of ovd_list_choices, sorted and without repeats."""
        # A lease that has been revoked is listed until its shape is asked for again.
        self._lib.ovd_await_verdicts(self._client, _ASK_ONLY_MS)
        text = ctypes.create_string_buffer(1)
        while (
            length := self._lib.ovd_list_choices(self._client, text, ctypes.c_size_t(len(text)))
        ) >= len(text):
            text = ctypes.create_string_buffer(length + 1)
        return sorted(set(text.value.decode().splitlines()))


def fingerprint(choices: list[str]) -> str:
    return hashlib.sha256("\n".join(choices).encode()).hexdigest()[:16]
