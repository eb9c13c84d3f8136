"""One chaos run: a daemon, the clients that call it, and the checks on both, phase by phase."""

import collections
import contextlib
import itertools
import math
import random
import re
import threading
import time
from pathlib import Path

from chaos import disruptions, workload
from chaos.client_pool import ClientPool
from chaos.denial_checker import NS_PER_S, DenialChecker
from chaos.volume import Volume
from harness import FAULTY, PATIENCE_S, wait_until
from harness.clock import Clock
from harness.overrides import flat_copy
from harness.rms_norm import RmsNorm
from harness.wire import Client, attributes

# Work that the machine has held up is tried again after at most 64 s.
RECOVERY_S = 64 + PATIENCE_S
MAX_MISSES = 20
REMEMBERED_SHAPES = 1024
UNUSED_N = 10_000  # no client has rows this long


class ChaosRun:
    def __init__(self, daemon, seed):
        self.daemon, self.random = daemon, random.Random(seed)
        self.kinds = workload.kinds(daemon.backend)
        names = sorted({self._override_of(kind) for kind in self.kinds if kind.override})
        daemon.overrides = [flat_copy(FAULTY / name, daemon.folder / name) for name in names]
        daemon.args += ["--idle-exit", "2s"]
        self.checker = DenialChecker(
            {(self._override_of(kind), kind.denied_for) for kind in self.kinds}
        )
        self.volume = Volume(daemon)
        self.state = self.volume.state
        # In a folder of its own, which can be removed.
        daemon.socket = daemon.folder / "run/ovd.sock"
        daemon.env["OVD_SOCKET"] = str(daemon.socket)
        self.clock = Clock(daemon)
        self.override_for = {kind.n: self._override_of(kind) for kind in self.kinds}
        self.client = self.pool = self.defaults = None
        self.with_restarts, self.began = False, time.monotonic()
        self.policy_bans = []  # the keys of each
        self.serial = itertools.count()
        self.timers, self.signals = [], 0
        self.threads, self.hurry = [], threading.Event()
        self.done, self.tally = collections.Counter(), collections.Counter()

    def close(self):
        self._finish_pending()
        self.volume.close()

    def _override_of(self, kind):
        return f"{kind.override or 'rms_norm'}.{self.daemon.backend}"

    def write_policy(self, defaults=None):
        self.defaults = defaults
        self.daemon.write_policy(workload.policy(self.daemon.backend, defaults, self.policy_bans))

    def _reload(self):
        self.write_policy()
        assert not self.client.call(reload_policy={}).error

    def try_start(self):
        """Returns what the daemon printed if it refuses to start."""
        self.write_policy()
        known = len(self.daemon.log())
        try:
            self.daemon.start()
        except AssertionError:
            if self.daemon.process.poll() != 1:
                raise
            self.daemon.wait()
            return self.daemon.log()[known:]
        return None

    def reconnect(self):
        self.client = self.daemon.connect()
        self.audit(restarted=True)

    def start(self):
        refusal = self.try_start()
        assert refusal is None, f"the daemon refuses to start:\n{refusal}"
        self.reconnect()

    def later(self, seconds, action):
        self.timers.append((time.monotonic() + seconds, action))

    def _run_timers(self, now):
        due = [action for when, action in self.timers if when <= now]
        self.timers = [timer for timer in self.timers if timer[0] > now]
        for action in due:
            action()

    def in_background(self, seconds, action):
        """As `later`, for an action that a request of the test's own may be waiting for."""
        self.threads.append(threading.Thread(target=lambda: (self.hurry.wait(seconds), action())))
        self.threads[-1].start()

    def _finish_pending(self):
        self._run_timers(math.inf)
        self.hurry.set()
        while self.threads:
            self.threads.pop().join()
        self.hurry.clear()

    def _has_written_all(self):
        return not self.volume.is_full and not any(
            problem.startswith("denials") for problem in self.client.status().problems
        )

    def idle(self, seconds):
        time.sleep(seconds)
        self._run_timers(time.monotonic())
        if self.checker.may_be_unsaved and self._has_written_all():
            self.checker.end_unsaved()

    def free_disk(self):
        if self.checker.may_be_unsaved:
            self.volume.free()
        wait_until(
            lambda: self.idle(0) or not self.checker.may_be_unsaved, "the denials to be written"
        )

    def _check_calls(self, pool):
        """Checks the calls that have been read since the last time, and returns them."""
        assert not pool.failures, "\n".join(pool.failures[:20])
        calls, pool.calls = pool.calls, []
        for call in calls:
            self.checker.note_call(call, self.override_for[call.keys["n"]])
        return calls

    def _new_calls(self):
        if not self.pool:
            return []
        self.pool.read()
        return self._check_calls(self.pool)

    def _assert_enforced(self, ban):
        """Most bans are of shapes that no client calls, so the daemon is asked what it would do."""
        keys = [f"{name}={value}" for name, value in attributes(ban.shape).items()]
        suppose = {"use": [ban.override], "settings": {"run": "isolated"}}
        answer = self.client.call(explain={"op": ban.op, "keys": keys, "suppose": suppose})
        assert answer.outcome.reason == "operator", f"listed, but it does not bind:\n{ban}"

    def audit(self, restarted=False):
        self._new_calls()
        denials = self.client.denials()
        self.checker.audit(denials, restarted)
        for denial in denials:
            # A supposition sets the policy's bans aside. Those are all of shapes that are called.
            if denial.reason == "operator" and not denial.source:
                self._assert_enforced(denial)
        return denials

    def ban(self, keys, seconds=None, note=""):
        """Denies the shipped override. Returns the reply."""
        began = time.monotonic_ns()
        request = {
            "override": self.daemon.shipped,
            "keys": [f"{name}={value}" for name, value in keys.items()],
            "duration_ms": (seconds or 0) * 1000,
            "note": note,
        }
        reply = self.client.call(add_denial=request)
        if not reply.warning:
            until = began + seconds * NS_PER_S if seconds else math.inf
            self.checker.note_banned(reply.denials[0], until)
        self.checker.warnings += "memory only" in reply.warning
        return reply

    def ban_any(self, seconds=None, note=""):
        """One in five takes a lease from a client."""
        n = 64 if self.random.random() < 0.2 else UNUSED_N + next(self.serial)
        return self.ban({"m": self.random.randint(1, 8), "n": n}, seconds, note)

    def ban_by_policy(self, bans):
        """Replaces the policy's `deny` list, which every later policy keeps."""
        earlier = [denial.id for denial in self.audit() if denial.source]
        self.checker.note_removed(earlier, time.monotonic_ns())
        self.policy_bans = bans
        self._reload()
        listed = [denial for denial in self.audit() if denial.source]
        assert [attributes(denial.shape) for denial in listed] == bans
        for denial in listed:
            self.checker.note_banned(denial)

    def _await_dispatches(self, keys, count, served_by=None):
        since, found = time.monotonic_ns(), []

        def are_enough():
            self.idle(0)
            found.extend(
                call
                for call in self._new_calls()
                if call.function == "ovd_dispatch"
                and call.began > since
                and keys.items() <= call.keys.items()
                and served_by in (None, call.served_by)
            )
            return len(found) >= count

        wait_until(are_enough, f"{count} calls of ovd_dispatch with {keys}", RECOVERY_S)

    def await_calls(self, keys):
        """Lets clients that may hold leases make some calls with these keys."""
        self._await_dispatches(keys, 12)

    def await_lease(self, keys):
        if self.defaults:
            self._reload()
        self._await_dispatches(keys, 4, self.daemon.shipped)

    @contextlib.contextmanager
    def revoking(self):
        """Clients hold leases as the block begins. After it, a ban must still take them away."""
        self.free_disk()
        self.await_lease(workload.BUSY)
        yield
        ban = self.ban(workload.BUSY).denials[0]
        self.await_calls(workload.BUSY)
        self.remove_denials(lambda denial: denial.id == ban.id)

    def remove_denials(self, chosen):
        ids = [denial.id for denial in self.audit() if not denial.source and chosen(denial)]
        began = time.monotonic_ns()
        # A large transaction would leave so many free pages that a full disk went unfelt.
        for first in range(0, len(ids), 4):
            self.client.call(remove_denials={"ids": ids[first : first + 4]})
        self.checker.note_removed(ids, began)
        return bool(ids)

    def make_work(self):
        """Has something planned, compiled and tried."""
        if self.with_restarts:
            # A replaced version stays in the daemon by design, so only this phase edits one.
            override, began = self.random.choice(self.daemon.overrides), time.monotonic_ns()
            with open(override / "kernel.h", "a") as source:
                source.write("/* revised */\n")
            self._reload()
            self.checker.note_edited(override.name, began)
        else:
            self.remove_denials(lambda denial: denial.reason == "wrong_result")
            # A new variant has no back-off to wait out, and one that fails leaves no code behind.
            with Client(self.daemon.socket) as client:
                RmsNorm(client, (1, workload.LONG_ROW + 1 + next(self.serial))).send()

    def _run_round(self):
        actions = list(disruptions.by_name(self.with_restarts, self.volume.path).items())
        self.random.shuffle(actions)
        misses = collections.Counter()
        # A disruption that found no target is tried again after the others.
        while actions:
            name, action = actions.pop(0)
            print(f"{time.monotonic() - self.began:6.1f} s: {name}")
            if action(self):
                self.done[name] += 1
            else:
                misses[name] += 1
                assert misses[name] < MAX_MISSES, f"could not {name}"
                actions.append((name, action))
            self.idle(self.random.uniform(0, 0.15))

    def run_phase(self, calls, with_restarts):
        """Runs rounds of every disruption until that many calls have been checked."""
        self.with_restarts = with_restarts
        # The shipped override gets two calls in three.
        kinds = workload.SHIPPED * 2 + self.kinds
        with ClientPool(self.daemon, kinds, self.random.getrandbits(31)) as self.pool:
            if not with_restarts:
                wait_until(lambda: self.pool.read() or self.pool.tally["leased"], "a lease")
            while True:
                self._run_round()
                self.audit()
                if self.pool.tally["checked"] >= calls:
                    break
            self._finish_pending()
        pool, self.pool = self.pool, None
        self._check_calls(pool)
        self.checker.forget_ended_spans()
        worst = max(self.tally["worst_overrun_us"], pool.tally["worst_overrun_us"])
        self.tally.update(pool.tally)
        self.tally["worst_overrun_us"] = worst
        self.free_disk()

    def _serve(self, client, kind, rows):
        in_place = "yes" if kind.in_place else "no"
        call = RmsNorm(client, (rows, kind.n), kind.dtype, in_place=in_place)

        def has_verdict():
            outcome = call.run(wait=True)
            return outcome.reason != "pending" and outcome

        return wait_until(has_verdict, f"a verdict on {rows} rows of {kind}", RECOVERY_S)

    def _is_idle(self):
        status = self.client.status()
        return not status.compiling and not status.on_trial

    def recover(self):
        """Left alone, each sound override must serve again. All code is then loaded."""
        self.ban_by_policy([])
        # A trial that the clients set off could deny an override again, whose code would not load.
        wait_until(self._is_idle, "compiles and trials to end", RECOVERY_S)
        self.remove_denials(lambda _: True)
        # A remembered shape's size depends on its history. Fill the cache with equal ones.
        for eps in range(1, REMEMBERED_SHAPES + 1):
            self.client.explain(f"m=2 n=64 dtype=f32 eps={eps}")
        with Client(self.daemon.socket) as client:
            client.socket.settimeout(RECOVERY_S)
            for kind in self.kinds:
                for rows in [2] if kind.denied_for else kind.row_counts():
                    outcome = self._serve(client, kind, rows)
                    served = outcome.served_by == self._override_of(kind)
                    assert served or outcome.reason == kind.denied_for, outcome
        self.audit()

    def await_idle(self):
        """The store's process may stay, as the daemon keeps its descriptors in any case."""

        def is_alone():
            status = self.client.status()
            children = {child.name for child in self.daemon.children()} - {"ovd-store"}
            return status.clients == 1 and not status.buffers and not children

        wait_until(is_alone, "the clients and children to leave")

    def private_kib(self):
        status = Path(f"/proc/{self.daemon.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1])
