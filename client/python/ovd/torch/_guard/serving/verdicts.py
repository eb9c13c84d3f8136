"""Gets a guard's leases: asks the daemon, has trials held, and waits for their verdicts."""

import contextlib
import functools
import time
from collections.abc import Callable

import torch

from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.daemon import Lease
from ovd.torch._guard.data import inputs
from ovd.torch._guard.functions import sending
from ovd.torch._guard.records import Args, GuardError, Kwargs, Pair
from ovd.torch._guard.serving.refusals import Refusals
from ovd.torch._guard.serving.session import Session

# As for a native op: how long a class's first calls wait in a training step, and any call at most.
_BRIEF_WAIT_S = 4.0
_LONGEST_WAIT_S = 1800.0
_POLL_S = 0.05


class Verdicts:
    """Only a library's kernel has `refusals`. `first_asked` has the time for each class."""

    def __init__(
        self,
        pair: Pair,
        identity: str,
        session: Session,
        refusals: Refusals | None,
        first_asked: dict[str, float],
    ) -> None:
        self._pair, self._session, self._refusals = pair, session, refusals
        self._identity, self._first_asked = identity, first_asked

    @functools.cached_property
    def sent(self) -> bytes:
        return sending.dumps(self._pair)

    def ask(self, call: Call, repeatable: bool) -> Lease:
        gpu = call.device.index if call.device and call.device.type == "cuda" else None
        client, name = self._session.native.client.address, self._pair.name
        with contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu):
            return Lease(client, name, self._identity, call.keys, gpu, repeatable)

    def obtain(
        self,
        call: Call,
        lease: Lease | None,
        args: Args,
        kwargs: Kwargs,
        *,
        in_checkpoint: bool,
        must_wait: bool,
    ) -> Lease:
        """
        The newest lease for a call that is being made. `lease` is its last. Raises GuardError if
        the trial has shown that the kernel cannot be guarded.
        """
        repeatable = torch.are_deterministic_algorithms_enabled()
        if not lease or not lease.is_current() or lease.repeatable != repeatable:
            lease = self.ask(call, repeatable)
        if not lease.lacks_verdict:
            return lease

        start = time.monotonic()
        first_asked = self._first_asked.setdefault(call.class_keys, start)
        warming_s = self._session.native.spend_warming()
        may_put_off = not lease.is_pending and warming_s <= 0
        if may_put_off and self._session.trials.is_futile(lease.call, call, lease.settings):
            return lease
        first_call = lease.settings.first_call
        if self._refusals and first_call == "auto" and call.needs_grad:
            must_wait |= not self._refusals.runs_unguarded(call.class_keys)
        if warming_s > 0 and not repeatable:
            deadline = start + warming_s
        elif must_wait or repeatable or first_call == "wait":
            deadline = start + _LONGEST_WAIT_S
        else:
            deadline = first_asked + (
                _BRIEF_WAIT_S if first_call == "auto" and in_checkpoint else 0
            )
        try:
            return self.wait(call, lease, deadline, (args, kwargs))
        finally:
            if warming_s > 0:
                self._session.native.spend_warming(time.monotonic() - start)

    def wait(
        self, call: Call, lease: Lease, deadline: float, arguments: tuple[Args, Kwargs] | None
    ) -> Lease:
        """Without the call's arguments, it can only wait for a trial that was asked for before."""
        if deadline <= time.monotonic():
            return self._poll(call, lease, deadline, arguments, lambda: None)
        with self._session.trials.waiting(), self._session.native.progress(self._pair.name) as show:
            return self._poll(call, lease, deadline, arguments, show)

    def _poll(
        self,
        call: Call,
        lease: Lease,
        deadline: float,
        arguments: tuple[Args, Kwargs] | None,
        show_progress: Callable[[], None],
    ) -> Lease:
        trials = self._session.trials
        trials.poll(0)
        while True:
            if error := trials.error(lease.call, call):
                raise GuardError(error)
            left_s = deadline - time.monotonic()
            if lease.needs_trial and not trials.is_in_hand(lease.call, call):
                # The lease may be older than the end of a trial.
                lease = self.ask(call, lease.repeatable)
                if lease.needs_trial and not arguments:
                    return lease
            if lease.needs_trial and arguments:
                self._submit(call, lease, *arguments, job_waits=left_s > _BRIEF_WAIT_S)
            if not lease.is_pending or left_s <= 0 or trials.trouble():
                return lease
            show_progress()
            trials.poll(min(left_s, _POLL_S))
            lease = self.ask(call, lease.repeatable)

    def _submit(
        self, call: Call, lease: Lease, args: Args, kwargs: Kwargs, job_waits: bool
    ) -> None:
        trials = self._session.trials
        # A dispatch mode, such as that of selective checkpointing, must not see the copies.
        with torch._C._DisableTorchDispatch():
            values = functools.partial(inputs.snapshot, call, args, kwargs)
            trials.submit(lease.call, self.sent, call, values, job_waits, lease.settings)
        if trouble := trials.trouble():
            self._session.warn_once(f"ovd cannot hold the trials of guards: {trouble}")
