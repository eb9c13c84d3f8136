"""The job's side of its fork server: hands it trials and isolated calls, and reads its answers."""

import contextlib
import itertools
import os
import pickle
import subprocess
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.data.inputs import Values
from ovd.torch._guard.functions import sending
from ovd.torch._guard.records import ClassName, Settings
from ovd.torch._guard.workers import channel, memory_gate
from ovd.torch._guard.workers.class_history import ClassHistory, Met
from ovd.torch._guard.workers.messages import (
    Cancel,
    Done,
    Environment,
    Hurry,
    Ready,
    Request,
    Unforkable,
)
from ovd.torch._guard.workers.server_process import ServerProcess

# Beyond these, only a trial that the job waits for is taken. The rest are submitted again later.
_MAX_TRIALS, _MAX_TRIAL_BYTES = 64, 512 << 20
# After a trial that gave the daemon no verdict, its class is left alone for this long.
_RETRY_S = 0.5
# A trial that keeps ending with no verdict, as for lack of memory, takes the GPU from the job for
# nothing. So it is put off for this many times its own length. After ten minutes the daemon would
# forget the failures, and have the job wait for the trial again.
_FUTILE_PAUSE_FACTOR, _MAX_FUTILE_PAUSE_S = 200, 500.0
# The pause before a server is started again doubles with each that dies before it is ready.
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.5, 64.0
# Another thread may read the message that a thread waits for.
_POLL_S = 0.05

# What copying and sending a call may raise.
_TROUBLE = (OSError, MemoryError, RuntimeError, TypeError, pickle.PickleError)

_Key = tuple[str, str, str]


def _key(name: ClassName, call: Call) -> _Key:
    return name.name, name.identity, call.class_keys


@dataclass
class _Trial:
    key: _Key
    size: int
    job_waits: bool
    settings: Settings


class Trials:
    """Safe for threads and across a fork. Trouble with the server raises nothing."""

    def __init__(self, socket: bytes | None) -> None:
        self.socket = socket
        self._server: ServerProcess | None = None
        self._preloads = True
        self._ids = itertools.count()
        self._errors: dict[_Key, str] = {}
        self._history = ClassHistory()
        self._reset()
        _instances.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._trials: dict[int, _Trial] = {}
        self._retry_times: dict[_Key, float] = {}
        # For a trial that ended with no verdict: its settings, and the end of its pause.
        self._futile: dict[_Key, tuple[Settings, float]] = {}
        # The isolated calls that threads wait for, and their ends once those have come.
        self._calls: dict[int, tuple[Done, list[int]] | None] = {}
        self._failures, self._next_start = 0, 0.0
        self._is_ready = False
        self._trouble: str | None = None
        self.close()

    def start(self) -> None:
        """Starts the fork server unless it is running, and does not wait for it."""
        with self._lock:
            self._read_messages()
            if self._server or time.monotonic() < self._next_start:
                return
            try:
                self._server = ServerProcess(self._preloads)
            except (OSError, ValueError, subprocess.SubprocessError) as error:
                self._back_off(str(error))

    def connect(self, socket: bytes | None) -> None:
        """Forgets every trial and turns to another daemon, with the same fork server."""
        with self._lock:
            self.socket = socket
            self._send(Cancel())
            self._trials, self._retry_times, self._futile, self._errors = {}, {}, {}, {}

    def submit(
        self,
        name: ClassName,
        sent: bytes,
        call: Call,
        values: Callable[[], Values],
        job_waits: bool,
        settings: Settings,
    ) -> None:
        """Does nothing new while the call's class is in hand."""
        key = _key(name, call)
        with self._lock:
            self.start()
            for number, trial in self._trials.items():
                if trial.key == key and job_waits and not trial.job_waits:
                    trial.job_waits = self._send(Hurry(number))
            if not self._server or key in self._errors or self._holds(key):
                return
            held_bytes = sum(trial.size for trial in self._trials.values())
            if not job_waits and (
                len(self._trials) >= _MAX_TRIALS or held_bytes > _MAX_TRIAL_BYTES
            ):
                return
            try:
                copied = values()
                others = self._history.others(name, call, copied)
                number, size = self._request(name, sent, call, copied, job_waits, None, others)
                self._trials[number] = _Trial(key, size, job_waits, settings)
                self._history.add_tried(name, call, copied)
            except _TROUBLE:
                self._retry_times[key] = time.monotonic() + _RETRY_S

    def note_leased(self, name: ClassName, call: Call, notes: dict[str, Any]) -> None:
        """The job runs the kernel for this class, so later trials must meet the state it leaves."""
        with self._lock:
            self._history.add_leased(name, call, notes)

    def run_call(
        self, name: ClassName, sent: bytes, call: Call, values: object, settings: Settings
    ) -> tuple[Done, Any]:
        """Waits for an isolated call. Its results are None unless it has succeeded."""
        number = -1
        try:
            with self._lock:
                self.start()
                number, _ = self._request(name, sent, call, values, True, settings)
                self._calls[number] = None
            with self.waiting():
                while self._calls[number] is None:
                    self.poll(_POLL_S)
            done, results = self._calls[number] or (Done(number), [])
            return done, channel.load(results[0]) if results else None
        except _TROUBLE:
            return Done(number), None
        finally:
            with self._lock:
                if end := self._calls.pop(number, None):
                    channel.close_all(end[1])

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Put this around a wait for a verdict. Until it ends, a trial may take more memory."""
        with contextlib.ExitStack() as stack:
            with self._lock, contextlib.suppress(OSError, RuntimeError):
                stack.enter_context(memory_gate.gate().waiting())
            yield

    def poll(self, timeout_s: float) -> None:
        """Reads the server's messages. Returns at the first, or at the timeout."""
        with self._lock:
            if self._read_messages():
                return
            descriptors = [self._server.channel.fileno()] if self._server else []
        channel.wait(descriptors, timeout_s)
        with self._lock:
            self._read_messages()

    def is_in_hand(self, name: ClassName, call: Call) -> bool:
        with self._lock:
            self._read_messages()
            return self._holds(_key(name, call))

    def is_futile(self, name: ClassName, call: Call, settings: Settings) -> bool:
        """Whether the class's trial has lately ended with no verdict, under the same settings."""
        with self._lock:
            self._read_messages()
            tried_with, until = self._futile.get(_key(name, call), (None, 0.0))
            return tried_with == settings and time.monotonic() < until

    def error(self, name: ClassName, call: Call) -> str | None:
        """The message of the GuardError that the class's trial raised."""
        with self._lock:
            self._read_messages()
            return self._errors.get(_key(name, call))

    def trouble(self) -> str | None:
        """Why no trial can be held, if the fork server cannot start."""
        with self._lock:
            self._read_messages()
            return self._trouble

    def close(self) -> None:
        """Ends the fork server and its workers, and does not wait for them."""
        with self._lock:
            if self._server:
                self._server.close()
            self._server, self._is_ready, self._trials = None, False, {}
            self._calls = {number: end or (Done(number), []) for number, end in self._calls.items()}

    def _holds(self, key: _Key) -> bool:
        if time.monotonic() < self._retry_times.get(key, 0.0):
            return True
        self._retry_times.pop(key, None)
        return any(trial.key == key for trial in self._trials.values())

    def _request(
        self,
        name: ClassName,
        sent: bytes,
        call: Call,
        values: object,
        job_waits: bool,
        isolated: Settings | None,
        others: Sequence[Met] = (),
    ) -> tuple[int, int]:
        """Returns the request's id, and the bytes of its data."""
        if not self._server:
            raise ConnectionError
        gpu = call.device.index if call.device and call.device.type == "cuda" else None
        gate = memory_gate.gate()
        request = Request(
            id=next(self._ids),
            name=name,
            socket=self.socket,
            gpu=gpu,
            environment=Environment.capture(),
            modules=sending.modules(sent),
            job_waits=job_waits,
            job_evicts=gpu is not None and gate.evicts(),
            isolated=isolated,
            others=tuple((met.name, met.notes) for met in others),
        )
        data = channel.store((sent, call, values, [(met.call, met.values) for met in others]))
        try:
            self._server.channel.send(request, [data, gate.page], block=False)
            return request.id, os.fstat(data).st_size
        finally:
            os.close(data)

    def _send(self, message: object) -> bool:
        with contextlib.suppress(OSError):
            if self._server:
                self._server.channel.send(message, block=False)
                return True
        return False

    def _read_messages(self) -> bool:
        """Returns whether there were any."""
        has_read = False
        try:
            while self._server and (received := self._server.channel.receive()):
                has_read = True
                self._handle(*received)
        except (EOFError, OSError):
            if self._server and not self._is_ready:
                self._back_off(self._server.last_line() or "it was killed")
            self.close()
            return True
        return has_read

    def _handle(self, message: object, descriptors: list[int]) -> None:
        match message:
            case Ready():
                self._is_ready, self._failures, self._trouble = True, 0, None
            case Unforkable():
                self._preloads = False
                self.close()
            case Done(number) if number in self._calls:
                self._calls[number] = (message, descriptors)
            case Done(number, verdict, error, seconds):
                channel.close_all(descriptors)
                if trial := self._trials.pop(number, None):
                    if error is not None:
                        self._errors[trial.key] = error
                    elif verdict is None:
                        self._retry_times[trial.key] = time.monotonic() + _RETRY_S
                    elif verdict.reason not in ("", "slower"):
                        self._history.forget(*trial.key)
                    if verdict and verdict.reason == "pending":
                        pause_s = min(_FUTILE_PAUSE_FACTOR * seconds, _MAX_FUTILE_PAUSE_S)
                        self._futile[trial.key] = trial.settings, time.monotonic() + pause_s

    def _back_off(self, why: str) -> None:
        pause_s = min(_FIRST_BACKOFF_S * 2 ** min(self._failures, 16), _MAX_BACKOFF_S)
        self._next_start = time.monotonic() + pause_s
        self._failures += 1
        # One death may be an accident, and a job that waits should not give up for it.
        if self._failures > 1:
            self._trouble = f"the fork server for trials cannot start: {why}"


_instances: weakref.WeakSet[Trials] = weakref.WeakSet()


def _drop_parents_servers() -> None:
    for trials in _instances:
        trials._reset()


os.register_at_fork(after_in_child=_drop_parents_servers)
