"""Has right overrides tried on random shape classes, and counts the verdicts."""

import itertools
import os
import random
import re
import select
import time
from typing import NamedTuple

from harness.leases import Holder
from harness.random_calls import FAMILIES
from harness.starters import OPS, add_starter
from harness.wire import WireError, attributes

# In a long sweep the daemon has one call of each in hand, so that compiles overlap trials.
FAMILIES_AT_ONCE = 16
PROOF_IN_LOG = re.compile(r"info: (\S+) is proven for (.*), in (\d+) ms")


class Subject(NamedTuple):
    """An override, and the share of its families that are awkward."""

    name: str
    op: str
    awkward: float = 0


class Settings(NamedTuple):
    classes: int  # it stops once this many have a verdict
    family_size: int
    most_elements: int
    seed: int
    seconds: float


def add_starters(daemon):
    """Installs every op's starter, and gives their subjects."""
    return [Subject(add_starter(daemon, f"{op}.starter", op).name, op) for op in OPS]


def families(subjects, settings):
    """Lists of requests for a lease, which need no buffers and run nothing but the trial."""
    chance = random.Random(settings.seed)
    for subject in itertools.cycle(subjects):
        awkward = chance.random() < subject.awkward
        calls = FAMILIES[subject.op](chance, settings.most_elements, awkward)
        yield [
            {"call": call | {"wait": True}, "only": subject.name}
            for call in itertools.islice(calls, settings.family_size)
        ]


def leases(client, families, at_once, deadline):
    """Yields each call's override and lease, with a call of several families in hand."""
    in_flight = {}

    def ask(family):
        family = family or next(families)
        in_flight[client.send(ask_lease=family[-1])] = family

    for _ in range(at_once):
        ask([])
    while True:
        left = deadline - time.monotonic()
        assert left > 0, "the time limit has passed"
        if not select.select([client.socket], [], [], left)[0]:
            continue
        reply = client.receive()
        if reply.HasField("error"):
            raise WireError(reply.error)
        while client.descriptors:
            os.close(client.descriptors.pop())
        family = in_flight.pop(reply.id)
        ask(family if reply.lease.waiting else family[:-1])
        if not reply.lease.waiting:
            yield family[-1]["only"], reply.lease


class Tally:
    """For each verdict and override, the detail of each class."""

    def __init__(self, subjects):
        self.started = time.monotonic()
        self.names = list(dict.fromkeys(subject.name for subject in subjects))
        self.classes = {
            verdict: {name: {} for name in self.names}
            for verdict in ("proven", "denied", "pending", "unsupported")
        }

    def add(self, name, lease):
        outcome = lease.outcome
        if outcome.served_by == name:
            verdict = "proven"
        else:
            verdict = outcome.reason if outcome.reason in self.classes else "denied"
        self.classes[verdict][name][lease.shape_class] = outcome.detail

    def count(self, *verdicts):
        return sum(len(each) for verdict in verdicts for each in self.classes[verdict].values())

    def reaches(self, count):
        """Whether that many classes have a verdict, and among them one of each override."""
        proven, denied = self.classes["proven"], self.classes["denied"]
        each_has_one = all(proven[name] or denied[name] for name in self.names)
        return each_has_one and self.count("proven", "denied") >= count

    def lines(self, denials, counters, log):
        for details in self.classes["pending"].values():
            yield from (f"pending: {keys}: {why}" for keys, why in details.items())
        times = {name: [] for name in self.names}
        for name, keys, milliseconds in PROOF_IN_LOG.findall(log):
            times[name].append((int(milliseconds) / 1000, keys))
        for name, each in times.items():
            yield from (f"slowest: {name}: {keys}: {s} s" for s, keys in sorted(each)[:-6:-1])
        yield from denials
        for name in self.names:
            counts = (f"{len(each[name])} {verdict}" for verdict, each in self.classes.items())
            seconds = sum(s for s, _ in times[name])
            yield f"{name}: {', '.join(counts)}; {seconds:.1f} s in trials that passed"
        totals = ", ".join(f"{self.count(verdict)} {verdict}" for verdict in self.classes)
        yield (
            f"classes: {totals}; {counters['trials']} trials and {counters['compiles']} compiles "
            f"in {time.monotonic() - self.started:.0f} s"
        )


def describe(denial):
    keys = " ".join(f"{key}={value}" for key, value in attributes(denial.shape).items())
    return f"denied: {denial.override}: {keys}: {denial.reason}: {denial.detail}"


def sweep(daemon, subjects, settings):
    """
    Prints the counts and every denial, however it ends. Fails on a denial, or if time runs out.
    The subjects take turns at a family, so one that is listed twice gets twice as many. Gives the
    Tally.
    """
    client, control, tally = Holder(daemon.connect()).client, daemon.connect(), Tally(subjects)
    at_once = max(len(subjects), min(FAMILIES_AT_ONCE, settings.classes // 100))
    deadline = tally.started + settings.seconds
    answers = leases(client, families(subjects, settings), at_once, deadline)
    try:
        while not tally.reaches(settings.classes):
            tally.add(*next(answers))
    finally:
        denials, counters = [describe(denial) for denial in control.denials()], control.counters()
        print("", settings, *tally.lines(denials, counters, daemon.log()), sep="\n", flush=True)
    assert (denials, tally.count("denied")) == ([], 0)
    assert counters["trials"] >= settings.classes
    return tally
