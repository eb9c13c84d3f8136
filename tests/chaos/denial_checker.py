"""Checks that a daemon keeps and enforces the denials it acknowledged, and makes no false one."""

import collections
import math
import time
from dataclasses import dataclass

from harness.wire import attributes

NS_PER_S = 10**9


@dataclass
class Span:
    """A time in which an override must serve no call that has these keys."""

    override: str
    keys: dict
    since: int
    until: float = math.inf
    learned: bool = False

    def covers(self, call):
        in_time = self.since <= call.began and call.ended <= self.until
        return in_time and self.keys.items() <= call.keys.items()


class DenialChecker:
    """Times are CLOCK_MONOTONIC in nanoseconds, as the clients' are, so the date is irrelevant."""

    def __init__(self, expected):
        self.expected = expected  # pairs of an override and a reason
        self.required = {}  # the time until which each id must be listed
        self.spans = collections.defaultdict(list)  # by id
        self.warnings = 0
        self.removed_at, self.edited_at = {}, {}
        self.unsaved_periods = []  # the times in which the disk may have refused a write
        self.verified, self.true, self.temporary = set(), set(), set()
        self.turned_away = collections.Counter()  # calls that a ban covered, by libovd's function

    @property
    def may_be_unsaved(self):
        return bool(self.unsaved_periods) and self.unsaved_periods[-1][1] == math.inf

    def begin_unsaved(self):
        if not self.may_be_unsaved:
            self.unsaved_periods.append([time.monotonic_ns(), math.inf])

    def end_unsaved(self):
        self.unsaved_periods[-1][1] = time.monotonic_ns()

    def note_banned(self, denial, until=math.inf):
        """An operator's ban has been acknowledged. It may end by itself after `until`."""
        self.required[denial.id] = max(until, self.required.get(denial.id, 0))
        span = Span(denial.override, attributes(denial.shape), time.monotonic_ns(), until)
        self.spans[denial.id].append(span)

    def note_call(self, call, override):
        """Checks a client's call, for which the policy allows only that override."""
        for denial_id, spans in self.spans.items():
            if any(span.override == override and span.covers(call) for span in spans):
                assert call.served_by != override, f"denial {denial_id} did not bind: {call}"
                self.turned_away[call.function] += 1
                break
        if call.denial and call.reason != "operator":
            self._note_reported(call, override)

    def _note_reported(self, call, override):
        """A run's reply cannot warn of an unsaved denial, so it counts only while there is room."""
        unsaved = any(
            call.began <= end and start <= call.ended for start, end in self.unsaved_periods
        )
        if unsaved or call.began <= self.removed_at.get(call.denial, 0):
            return
        self.required[call.denial] = math.inf
        spans = self.spans[call.denial]
        if (
            (override, call.reason) in self.expected
            and call.began > self.edited_at.get(override, 0)
            and not any(span.keys == call.keys and span.until == math.inf for span in spans)
        ):
            spans.append(Span(override, call.keys, call.ended, learned=True))

    def _end(self, spans, when):
        for span in spans:
            span.until = min(span.until, when)

    def note_removed(self, ids, began):
        """They were lifted at some time between `began` and now."""
        for denial_id in ids:
            self.required.pop(denial_id, None)
            self._end(self.spans.get(denial_id, []), began)
        self.removed_at |= dict.fromkeys(ids, time.monotonic_ns())

    def note_edited(self, override, began):
        """An edited override starts clean, though its old denials stay listed."""
        for spans in self.spans.values():
            self._end((span for span in spans if span.learned and span.override == override), began)
        self.edited_at[override] = time.monotonic_ns()

    def note_time_passing(self, seconds):
        """The daemon's date and uptime are about to advance, and timed bans to end sooner."""
        now, skipped = time.monotonic_ns(), seconds * NS_PER_S
        self.required = {denial_id: until - skipped for denial_id, until in self.required.items()}
        for spans in self.spans.values():
            for span in spans:
                self._end([span], max(now, span.until - skipped))

    def forget_ended_spans(self):
        """For when every call so far has been noted."""
        now = time.monotonic_ns()
        for denial_id, spans in list(self.spans.items()):
            spans[:] = [span for span in spans if span.until > now]
            if not spans:
                del self.spans[denial_id]

    def due(self):
        now = time.monotonic_ns()
        return {denial_id for denial_id, until in self.required.items() if until > now}

    def audit(self, denials, restarted=False):
        """`denials` must have been listed after all that has been noted."""
        due = self.due()
        lost = due - {denial.id for denial in denials}
        assert not lost, f"acknowledged denials are lost: {sorted(lost)}"
        if restarted:
            self.verified |= due
        for denial in denials:
            if (denial.override, denial.reason) in self.expected:
                self.true.add((denial.id, denial.reason))
            elif denial.reason != "operator":
                assert denial.expires, f"a false denial is permanent:\n{denial}"
                self.temporary.add(denial.id)
