"""A daemon, its crowd and the books that are kept on both, through the acts of a chaos run."""

import collections
import itertools
import math
import random
import re
import shutil
import time
from pathlib import Path

from chaos import mayhem, mix
from chaos.crowd import Crowd
from chaos.ledger import Ledger
from chaos.volume import Volume
from harness import FAULTY, PATIENCE_S, wait_until
from harness.rms_norm import RmsNorm
from harness.wire import Client

# Work that the machine has held up is tried again after at most 64 s.
RECOVERY_S = 64 + PATIENCE_S
MAX_MISSES = 20
REMEMBERED_SHAPES = 1024


class Stage:
    def __init__(self, daemon, seed):
        self.daemon, self.random = daemon, random.Random(seed)
        self.kinds = mix.kinds(daemon.backend)
        names = sorted({self._override_of(kind) for kind in self.kinds if kind.override})
        daemon.overrides = [shutil.copytree(FAULTY / name, daemon.folder / name) for name in names]
        daemon.args += ["--idle-exit", "2s"]
        self.ledger = Ledger({(self._override_of(kind), kind.earns) for kind in self.kinds})
        self.volume = Volume(daemon)
        self.state = self.volume.path or daemon.state
        self.client = self.crowd = None
        self.stormy = False
        self.serial = itertools.count()
        self.timers, self.signals = [], 0
        self.done, self.tally = collections.Counter(), collections.Counter()

    def close(self):
        self._run_timers(math.inf)
        self.volume.close()

    def _override_of(self, kind):
        return f"{kind.override or 'rms_norm'}.{self.daemon.backend}"

    def write_policy(self, mood=None):
        self.daemon.write_policy(mix.policy(self.daemon.backend, mood))

    def _reload(self):
        self.write_policy()
        assert not self.client.call(reload_policy={}).error

    def start(self):
        self.write_policy()
        self.client = self.daemon.start().connect()
        self.audit(restarted=True)

    def later(self, seconds, action):
        self.timers.append((time.monotonic() + seconds, action))

    def _run_timers(self, now):
        due = [action for when, action in self.timers if when <= now]
        self.timers = [timer for timer in self.timers if timer[0] > now]
        for action in due:
            action()

    def _has_written_all(self):
        return not (self.state / "filler").exists() and not any(
            problem.startswith("denials") for problem in self.client.status().problems
        )

    def idle(self, seconds):
        time.sleep(seconds)
        self._run_timers(time.monotonic())
        if self.ledger.in_doubt and self._has_written_all():
            self.ledger.end_doubt()

    def _hear(self, crowd):
        assert not crowd.failures, "\n".join(crowd.failures[:20])
        while crowd.told:
            self.ledger.note_told(*crowd.told.pop())

    def audit(self, restarted=False):
        if self.crowd:
            self.crowd.read()
            self._hear(self.crowd)
        denials = self.client.denials()
        self.ledger.audit(denials, restarted)
        return denials

    def forgive(self, chosen):
        ids = [denial.id for denial in self.audit() if chosen(denial)]
        # A large transaction would leave so many free pages that a full disk went unfelt.
        for first in range(0, len(ids), 4):
            self.client.call(remove_denials={"ids": ids[first : first + 4]})
        self.ledger.note_removed(ids)
        return bool(ids)

    def make_work(self):
        """Has something planned, compiled and tried."""
        if self.stormy:
            # A replaced version stays in the daemon by design, so a steady act edits nothing.
            with open(self.random.choice(self.daemon.overrides) / "kernel.h", "a") as source:
                source.write("/* revised */\n")
            self._reload()
        else:
            self.forgive(lambda denial: denial.reason == "wrong_result")
            # A new variant has no back-off to wait out, and one that fails leaves no code behind.
            with Client(self.daemon.socket) as client:
                RmsNorm(client, (1, mix.LONG_ROW + 1 + next(self.serial))).send()

    def _play_deck(self):
        cards = list(mayhem.deck(self.stormy, self.volume.path).items())
        self.random.shuffle(cards)
        misses = collections.Counter()
        # A card that misses goes to the bottom.
        while cards:
            name, card = cards.pop(0)
            if card(self):
                self.done[name] += 1
            else:
                misses[name] += 1
                assert misses[name] < MAX_MISSES, f"could not {name}"
                cards.append((name, card))
            self.idle(self.random.uniform(0, 0.4))

    def act(self, calls, stormy):
        """Plays whole decks until that many calls are checked. Only a storm restarts the daemon."""
        self.stormy = stormy
        # The shipped override gets two calls in three.
        kinds = mix.SHIPPED * 2 + self.kinds
        with Crowd(self.daemon, kinds, self.random.getrandbits(31)) as self.crowd:
            if not stormy:
                wait_until(lambda: self.crowd.read() or self.crowd.tally["leased"], "a lease")
            while True:
                self._play_deck()
                self.audit()
                if self.crowd.tally["checked"] >= calls:
                    break
            self._run_timers(math.inf)
        crowd, self.crowd = self.crowd, None
        self._hear(crowd)
        worst = max(self.tally["worst_overrun_us"], crowd.tally["worst_overrun_us"])
        self.tally.update(crowd.tally)
        self.tally["worst_overrun_us"] = worst
        wait_until(lambda: self.idle(0) or not self.ledger.in_doubt, "the denials to be written")

    def _serve(self, client, kind, rows):
        in_place = "yes" if kind.in_place else "no"
        call = RmsNorm(client, (rows, kind.n), kind.dtype, in_place=in_place)

        def has_verdict():
            outcome = call.run(wait=True)
            return outcome.reason != "pending" and outcome

        return wait_until(has_verdict, f"a verdict on {rows} rows of {kind}", RECOVERY_S)

    def recover(self):
        """Left alone, each sound override must serve again. All code is then loaded."""
        self._reload()
        self.forgive(lambda _: True)
        # A remembered shape's size depends on its history. Like ones make rests comparable.
        for eps in range(1, REMEMBERED_SHAPES + 1):
            self.client.explain(f"m=2 n=64 dtype=f32 eps={eps}")
        with Client(self.daemon.socket) as client:
            client.socket.settimeout(RECOVERY_S)
            for kind in self.kinds:
                for rows in [2] if kind.earns else kind.row_counts():
                    outcome = self._serve(client, kind, rows)
                    served = outcome.served_by == self._override_of(kind)
                    assert served or outcome.reason == kind.earns, outcome
        self.audit()

    def rest(self):
        def is_alone():
            status = self.client.status()
            return status.clients == 1 and not status.buffers and not self.daemon.children()

        wait_until(is_alone, "the clients and children to leave")

    def private_kib(self):
        status = Path(f"/proc/{self.daemon.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1])
