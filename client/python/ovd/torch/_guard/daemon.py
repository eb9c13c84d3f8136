"""The functions of ovd_guard.h, for Python."""

import ctypes
import json
from ctypes import byref, c_char, c_char_p, c_double, c_int64, c_uint32, c_uint64, c_void_p
from typing import Self

from ovd import _core
from ovd.torch._guard.records import ClassName, Settings, Verdict

# From enum ovd_route and enum ovd_guard_turn.
DECLINED, LEASED, ISOLATED = range(3)
NOT_NEEDED, WAITING, GRANTED = range(3)

HOST = -1
_REPEATABLE = 16
_NO_VERDICT = 1
_NO_ANSWER, _NOT_SERVED = ("no_daemon", "trouble"), ("device", "invalid")
_TIMEOUT_MS = 10_000
# The daemon's limits on a verdict's texts. A script that is too long is left out, not cut.
_DETAIL_BYTES, _EVIDENCE_BYTES, _SCRIPT_BYTES = 1024, 4096, 40 << 10


class DaemonError(OSError):
    """The daemon is gone, or has refused a request."""


class _Call(ctypes.Structure):
    _fields_ = (*((name, c_char_p) for name in ("name", "identity", "keys")), ("gpu", c_int64))


class _Class(ctypes.Structure):
    _fields_ = tuple((name, c_char_p) for name in ("name", "identity", "keys", "device"))


class _Settings(ctypes.Structure):
    _fields_ = (
        ("compile_timeout_ms", c_uint64),
        ("compile_memory_bytes", c_uint64),
        ("launch_timeout_ms", c_uint64),
        ("trial_memory_bytes", c_uint64),
        ("audit_ppm", c_uint32),
        ("audit_auto", c_uint32),
        ("allow_nondeterministic", c_uint32),
        ("first_call", c_char * 12),
    )

    def read(self) -> Settings:
        return Settings(
            compile_timeout_s=self.compile_timeout_ms / 1000,
            launch_timeout_s=self.launch_timeout_ms / 1000,
            compile_memory_bytes=self.compile_memory_bytes,
            trial_memory_bytes=self.trial_memory_bytes,
            audit_share=self.audit_ppm / 1e6,
            audit_auto=bool(self.audit_auto),
            allow_nondeterministic=bool(self.allow_nondeterministic),
            first_call=self.first_call.decode(),
        )


class _Answer(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("route", c_int64),
        ("served_by", c_char * 64),
        ("reason", c_char * 32),
        ("detail", c_char * 256),
        ("flags", c_uint64),
        ("settings", _Settings),
        ("needs_trial", c_uint32),
        ("is_pending", c_uint32),
        ("device", c_char * 48),
        ("notes", c_char * 8193),
    )


class _Verdict(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("reason", "detail", "evidence", "script", "notes")),
        ("least_tokens", c_int64),
        ("most_tokens", c_int64),
        ("kernel_us", c_double),
        ("reference_us", c_double),
        ("bytes", c_uint64),
        ("cases", c_uint32),
        ("live", c_uint32),
    )


def _check(status: int) -> None:
    if status:
        raise DaemonError(_core.last_error())


def _encode(text: str, limit: int | None = None) -> bytes:
    whole = text.replace("\0", " ").encode(errors="backslashreplace")
    return whole[:limit].decode(errors="ignore").encode()


def _class(call: ClassName) -> _Class:
    return _Class(*map(str.encode, (call.name, call.identity, call.keys, call.device)))


class Lease:
    """The daemon's answer for a call of a guard. `gpu` is None for the host."""

    address = 0

    def __init__(
        self, client: int, name: str, identity: str, keys: str, gpu: int | None, repeatable: bool
    ) -> None:
        self._lib, self._client = _core.load_libovd(), c_void_p(client)
        call = _Call(name.encode(), identity.encode(), keys.encode(), HOST if gpu is None else gpu)
        flags, lease, answer = c_uint64(_REPEATABLE if repeatable else 0), c_void_p(), _Answer()
        _check(
            self._lib.ovd_guard_ask(
                self._client, byref(call), flags, _TIMEOUT_MS, byref(lease), byref(answer)
            )
        )
        self.address = lease.value or 0
        self.call = ClassName(name, identity, keys, answer.device.decode())
        self.repeatable = repeatable
        self.route: int = answer.route
        self.reason: str = answer.reason.decode()
        self.detail: str = answer.detail.decode(errors="replace")
        self.needs_trial = bool(answer.needs_trial)
        self.is_pending = bool(answer.is_pending)
        self.is_answer = self.reason not in _NO_ANSWER
        self.lacks_verdict = (
            bool(answer.flags & _NO_VERDICT) or not self.is_answer or self.reason in _NOT_SERVED
        )
        self.settings: Settings = answer.settings.read()
        self.notes = json.loads(answer.notes or b"{}")

    def is_current(self) -> bool:
        return bool(self._lib.ovd_guard_is_current(self._client, c_void_p(self.address)))

    def is_revoked(self) -> bool:
        return bool(self._lib.ovd_guard_is_revoked(self._client, c_void_p(self.address)))

    def count(self) -> None:
        self._lib.ovd_guard_count(c_void_p(self.address))

    def __del__(self) -> None:
        if self.address:
            self._lib.ovd_guard_release(c_void_p(self.address))


class Connection:
    """A client of its own, for trials and verdicts. Each method may raise DaemonError."""

    def __init__(self, socket: bytes | None) -> None:
        self._lib, self._client = _core.load_libovd(), c_void_p()
        _check(self._lib.ovd_open(socket, byref(self._client)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._lib.ovd_close(self._client)
        self._client = c_void_p()

    def begin_trial(self, call: ClassName, timeout_s: float) -> tuple[int, Settings]:
        """Waits for the device's turn. Returns NOT_NEEDED, WAITING or GRANTED."""
        turn, settings = ctypes.c_int(), _Settings()
        timeout_ms = round(timeout_s * 1000)
        _check(
            self._lib.ovd_guard_begin_trial(
                self._client, byref(_class(call)), timeout_ms, byref(turn), byref(settings)
            )
        )
        return turn.value, settings.read()

    def extend_trial(self, duration_s: float) -> None:
        duration_ms = c_uint64(round(duration_s * 1000))
        _check(self._lib.ovd_guard_extend_trial(self._client, duration_ms, _TIMEOUT_MS))

    def report(self, call: ClassName, verdict: Verdict) -> None:
        script = _encode(verdict.script)
        message = _Verdict(
            verdict.reason.encode(),
            _encode(verdict.detail, _DETAIL_BYTES),
            _encode(verdict.evidence, _EVIDENCE_BYTES),
            script if len(script) <= _SCRIPT_BYTES else b"",
            json.dumps(verdict.notes).encode(),
            verdict.least_tokens,
            verdict.most_tokens,
            verdict.kernel_us,
            verdict.reference_us,
            verdict.bytes,
            verdict.cases,
            verdict.live,
        )
        _check(
            self._lib.ovd_guard_report(
                self._client, byref(_class(call)), byref(message), _TIMEOUT_MS
            )
        )
