"""
What a job knows against a library's kernel. Such a kernel runs where no verdict can be had, as it
would without ovd, unless that could undo a denial or a ban.
"""

from ovd.torch._guard.daemon import DECLINED, Lease

# These hold for one class, and say nothing against the kernel.
_HARMLESS = ("slower", "frozen", "unsupported")
# A trial that lacks memory may end before it has shown whether its class compiles.
_COMPILE_FAILURES = ("compile_timeout", "compile_memory")
_MOST_ANSWERS = 4096


class Refusals:
    def __init__(self) -> None:
        self._reasons: dict[str, str] = {}
        self._answers: dict[str, Lease] = {}
        self._newest: Lease | None = None
        self._unguarded: set[str] = set()

    def note(self, class_keys: str, lease: Lease) -> None:
        if not lease.is_answer:
            return
        if len(self._answers) >= _MOST_ANSWERS:
            self._answers.clear()
            self._unguarded.clear()
        if not lease.lacks_verdict:
            self._unguarded.discard(class_keys)
        self._newest = self._answers[class_keys] = lease
        if lease.route != DECLINED:
            self._reasons.pop(class_keys, None)
        elif not lease.lacks_verdict:
            self._reasons[class_keys] = lease.reason

    def runs_unguarded(self, class_keys: str) -> bool:
        """Whether the kernel served the class's last call that lacked a verdict."""
        return class_keys in self._unguarded

    def admit(self, class_keys: str, lease: Lease, is_coming: bool) -> bool:
        """
        Whether the kernel runs for this lease, which lacks a verdict. Once it has, it goes on while
        the class is tried again, since the reference would only slow the job, or need more memory.
        """
        may_run = not is_coming or self.runs_unguarded(class_keys)
        if may_run and not self._forbid(class_keys, lease):
            self._unguarded.add(class_keys)
        else:
            self._unguarded.discard(class_keys)
        return self.runs_unguarded(class_keys)

    def _forbid(self, class_keys: str, lease: Lease) -> bool:
        if class_keys in self._reasons:
            return True
        reasons = set(self._reasons.values())
        last = self._answers.get(class_keys)
        # A daemon that has gone can no longer say what it denied, or why it revoked a lease.
        if not lease.is_answer:
            if not last and reasons.difference(_HARMLESS):
                return True
            if (known := last or self._newest) and known.is_revoked():
                return True
        is_proven = last is not None and last.route != DECLINED
        return not is_proven and not reasons.isdisjoint(_COMPILE_FAILURES)
