"""The denials that a daemon has acknowledged, and whether it has kept them and deserved to."""

import math
import time


class Ledger:
    """Times are CLOCK_MONOTONIC in nanoseconds, as the crowd's are."""

    def __init__(self, earned):
        self.earned = earned  # pairs of an override and a reason
        self.owed, self.warnings = set(), 0
        self.removed_at = {}
        self.doubts = []  # the spans in which the disk may have refused a write
        self.verified, self.true, self.passing = set(), set(), set()

    @property
    def in_doubt(self):
        return bool(self.doubts) and self.doubts[-1][1] == math.inf

    def begin_doubt(self):
        if not self.in_doubt:
            self.doubts.append([time.monotonic_ns(), math.inf])

    def end_doubt(self):
        self.doubts[-1][1] = time.monotonic_ns()

    def note_added(self, reply):
        if reply.warning:
            self.warnings += 1
        else:
            self.owed.add(reply.denials[0].id)

    def note_told(self, denial_id, began, ended):
        """A run's reply has no warning to give, so it counts only while the disk has room."""
        doubtful = any(began <= end and start <= ended for start, end in self.doubts)
        if not doubtful and began > self.removed_at.get(denial_id, 0):
            self.owed.add(denial_id)

    def note_removed(self, ids):
        self.owed -= set(ids)
        self.removed_at |= dict.fromkeys(ids, time.monotonic_ns())

    def audit(self, denials, restarted=False):
        """`denials` must have been listed after all that has been noted."""
        lost = self.owed - {denial.id for denial in denials}
        assert not lost, f"acknowledged denials are lost: {sorted(lost)}"
        if restarted:
            self.verified |= self.owed
        for denial in denials:
            if (denial.override, denial.reason) in self.earned:
                self.true.add((denial.id, denial.reason))
            elif denial.reason != "operator":
                assert denial.expires, f"a false denial is permanent:\n{denial}"
                self.passing.add(denial.id)
