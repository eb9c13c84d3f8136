"""The process's one client, and the start of a daemon for it. This module imports no framework."""

import ctypes
import json
import os
import subprocess
from typing import Any

from ovd import _core, _programs

# ovd-run gives up on a daemon's start before this.
_START_TIMEOUT_S = 90
_OVCTL_TIMEOUT_S = 3

_client: _core.Client | None = None
_socket: bytes | None = None


def switch(socket: str | os.PathLike[str] | None) -> _core.Client:
    """
    Opens a new client, for `socket` or else for the default places. The caller closes the previous
    one. Raises ValueError for a path that no socket can have, and OSError without libovd.
    """
    global _client, _socket
    # Nothing can listen at the null device.
    named = os.devnull if _core.is_disabled() else socket
    path = None if named is None else os.fsencode(os.path.abspath(named))
    address = ctypes.c_void_p()
    _core.load_libovd().ovd_open(path, ctypes.byref(address))
    if not address.value:
        raise ValueError(_core.last_error())
    _client, _socket = _core.Client(address.value), path
    return _client


def client() -> _core.Client:
    """Raises as switch() does."""
    return _client or switch(None)


def backend() -> str | None:
    """The daemon's back end, or None if no daemon has answered yet."""
    return _client.backend() if _client else None


def named_socket() -> bytes | None:
    """The socket that was given to switch()."""
    return _socket


def ensure_daemon() -> str | None:
    """
    Starts the user's daemon if none answers, unless a socket was named. The client stays connected,
    so that the daemon does not leave before the job's first call. Returns why there is no daemon.
    """
    if _socket or os.environ.get("OVD_SOCKET") or client().connect():
        return None
    try:
        done = subprocess.run(
            [_core.PACKAGE / "bin/ovd-run", "--start-daemon"],
            env=_programs.environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_START_TIMEOUT_S,
        )
    except (OSError, subprocess.SubprocessError) as error:
        return str(error)
    if not client().connect():
        return done.stderr.removeprefix("ovd: no daemon: ").strip() or _core.last_error()
    if done.stderr:
        _core.say(done.stderr.strip())
    return None


def ask_ovctl(*words: str) -> dict[str, Any]:
    """The JSON object that the command prints, or an empty one if it fails."""
    socket = ["--socket", os.fsdecode(_socket)] if _socket else []
    try:
        done = subprocess.run(
            [_core.PACKAGE / "bin/ovctl", "--json", *socket, *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_OVCTL_TIMEOUT_S,
            check=True,
        )
        return dict(json.loads(done.stdout))
    except (OSError, ValueError, subprocess.SubprocessError):
        return {}
