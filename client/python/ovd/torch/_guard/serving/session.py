"""What the guards of a process share, from the first call of one."""

import atexit
import weakref
from collections import defaultdict, deque

from ovd import _core
from ovd.torch import _native
from ovd.torch._guard import daemon
from ovd.torch._guard.audits.audit import Audits
from ovd.torch._guard.records import ClassName, Verdict
from ovd.torch._guard.serving.refusals import Refusals
from ovd.torch._guard.serving.site import Sites
from ovd.torch._guard.workers.trials import Trials

# The sites of this many guards outlive them, for the next guard with the same code.
_RECENT_GUARDS = 64


class Session:
    def __init__(self, native: _native.Native) -> None:
        self.native = native
        self.trials = Trials(native.socket)
        # These two are by a guard's name and identity. A forked child keeps them.
        self._refusals: defaultdict[tuple[str, str], Refusals] = defaultdict(Refusals)
        self._unreported: dict[tuple[str, str, str], str] = {}
        self.start_afresh()
        atexit.register(self._close)

    def start_afresh(self) -> None:
        """Forgets the leases, as a forked child must."""
        self.audits = Audits(self.report_failure)
        self._sites: weakref.WeakValueDictionary[object, Sites] = weakref.WeakValueDictionary()
        self._recent: deque[Sites] = deque(maxlen=_RECENT_GUARDS)
        self._warnings: set[str] = set()

    def reconnect(self) -> None:
        """Forgets all that was learnt with the last daemon."""
        self.audits.collect()
        self.trials.connect(self.native.socket)
        self._refusals.clear()
        self._unreported.clear()
        self.start_afresh()

    def _close(self) -> None:
        self.audits.collect()
        self.trials.close()

    def sites(self, name: str, identity: str, is_library: bool) -> Sites:
        sites = self._sites.setdefault((name, identity, is_library), Sites())
        if sites not in list(self._recent):
            self._recent.append(sites)
        return sites

    def refusals(self, name: str, identity: str) -> Refusals:
        return self._refusals[name, identity]

    def report_failure(self, call: ClassName, class_keys: str, verdict: Verdict) -> None:
        """Has the class denied. If the daemon cannot be told, it is still kept from this job."""
        if self.unreported_failure(call, class_keys):
            return
        try:
            with daemon.Connection(self.native.socket) as connection:
                connection.report(call, verdict)
        except daemon.DaemonError:
            self._unreported[call.name, call.identity, class_keys] = verdict.reason
        for is_library in (False, True):
            if sites := self._sites.get((call.name, call.identity, is_library)):
                sites.answers.clear()

    def unreported_failure(self, call: ClassName, class_keys: str) -> str | None:
        return self._unreported.get((call.name, call.identity, class_keys))

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            _core.warn(message)
