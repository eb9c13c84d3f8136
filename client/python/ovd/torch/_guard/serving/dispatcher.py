"""
Decides what serves each call of a guard, and runs it. Calls enter shim/guard.cpp, which comes here
only if it has no answer that still holds.
"""

import ctypes
import dataclasses
import functools
import traceback
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch._C import _TorchDispatchModeKey
from torch.utils.checkpoint import CheckpointError, _StopRecomputationError

from ovd.torch._guard import daemon
from ovd.torch._guard.calls import call_class
from ovd.torch._guard.daemon import Lease
from ovd.torch._guard.functions import tuning
from ovd.torch._guard.records import Args, Function, GuardError, Kwargs, Pair, Verdict
from ovd.torch._guard.scripts import repro
from ovd.torch._guard.serving import registry, signatures
from ovd.torch._guard.serving.scalars import Scalars
from ovd.torch._guard.serving.site import NEVER, Choice, Entry, Site, forward_sites
from ovd.torch._guard.serving.verdicts import Verdicts
from ovd.torch._guard.workers import isolated

_MOST_SITES = 4096
_TRACING_MODES = tuple(_TorchDispatchModeKey.__members__.values())

# These pass through a kernel, and are not its failure.
_JOBS_OWN = (torch.OutOfMemoryError, MemoryError, CheckpointError, _StopRecomputationError, Warning)

# The tuple that shim/guard.cpp takes: the entry's address and the function to call. The rest must
# outlive the call.
Answer = tuple[int, Function, Site, Entry, Lease]


def _is_traced() -> bool:
    """Whether the call is being recorded or transformed, which only the reference can be."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
        or any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)
    )


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class Dispatcher:
    """
    Serves one guard in one session. With `is_library`, the job would run the kernel even without
    ovd, so it still does where there can be no verdict.
    """

    def __init__(self, pair: Pair, session: registry.Session, is_library: bool) -> None:
        self._pair, self._session, self._is_library = pair, session, is_library
        self._verdicts = Verdicts(pair, session, is_library)
        self._scalars = Scalars()
        self._answers: dict[bytes, Answer] = {}
        self._sites: dict[tuple[int, bytes], Site] = {}
        self._by_sizes: defaultdict[object, weakref.WeakSet[Site]] = defaultdict(weakref.WeakSet)
        # Why the daemon has refused each class. That still holds once the daemon is gone.
        self._refusals: dict[str, str] = {}
        self._raised: set[str] = set()  # classes whose exception could not be reported

        state = (self._answers, ctypes.addressof(self._scalars.mask), self._decide, self._recover)
        new_function = session.native.shim.ovd_torch_new_guard_function
        self.call: Function = new_function(ctypes.py_object(state), False)
        self._call_with: Function = new_function(ctypes.py_object(state), True)

    def renew_leases(self) -> None:
        for site in list(self._sites.values()):
            if site.lease and not site.lease.is_current():
                site.lease = self._verdicts.ask(site.call, site.lease.repeatable)

    def await_verdicts(self, deadline: float) -> bool:
        self.renew_leases()
        complete = True
        for site in list(self._sites.values()):
            if site.lease and site.lease.is_pending:
                try:
                    site.lease = self._verdicts.wait(site.call, site.lease, deadline, None)
                except GuardError:
                    if not self._is_library:
                        raise
                self._answers.pop(site.key, None)
                complete &= not site.lease.is_pending
        return complete

    def _decide(
        self, args: Args, kwargs: Kwargs, key: bytes, step: int, in_checkpoint: int, recomputed: int
    ) -> Any:
        mask = self._scalars.mask.value
        try:
            site = None if _is_traced() else self._site_of(args, kwargs, key)
            if site:
                held = self._held(site, step, bool(recomputed))
                wanted = self._ask(site, held, args, kwargs, bool(in_checkpoint))
        except (TypeError, GuardError) as error:
            if not self._is_library:
                raise
            self._session.warn_once(f"{error}. {self._pair.name} runs unguarded")
            site = None
        if self._scalars.mask.value != mask:
            self._answers.clear()
            return self.call(args, kwargs)
        if not site:
            return run_unguarded(self._pair, self._is_library, "unsupported", args, kwargs)

        choice = self._keep(site, held, wanted, bool(in_checkpoint)) if held else wanted
        if not recomputed and site.record(step, choice):
            for each in list(self._by_sizes[site.call.sizes]):
                self._answers.pop(each.key, None)
        return self._run(site, choice, args, kwargs, lasts=choice is wanted)

    def _site_of(self, args: Args, kwargs: Kwargs, key: bytes) -> Site | None:
        """None if the call cannot be tried, or has shown that some argument varies."""
        if site := self._sites.get((self._scalars.mask.value, key)):
            return site
        call = call_class.describe(args, kwargs, self._pair.options, self._scalars.varying)
        signatures.check_call(self._pair, args, kwargs)
        if call.device is None or not key or self._scalars.observe(call):
            return None
        return self._add(Site(key, call))

    def _add(self, site: Site) -> Site:
        if len(self._sites) >= _MOST_SITES:
            oldest = self._sites.pop(next(iter(self._sites)))
            self._answers.pop(oldest.key, None)
            self._by_sizes.pop(oldest.call.sizes, None)
        self._sites[self._scalars.mask.value, site.key] = site
        self._by_sizes[site.call.sizes].add(site)
        return site

    def _held(self, site: Site, step: int, recomputed: bool) -> Choice | None:
        """What this step has already run for the call, or for the one that it recomputes."""
        if not step:
            return None
        sites = [site]
        if recomputed:
            sites = forward_sites(site, self._by_sizes[site.call.sizes], _has_saved_tensor_hooks())
        return next((choice for each in sites if (choice := each.choice_in(step))), None)

    def _ask(
        self, site: Site, held: Choice | None, args: Args, kwargs: Kwargs, in_checkpoint: bool
    ) -> Choice:
        """What the daemon would have serve the call now."""
        call = site.call
        assert call.device
        if _is_capturing(call.device):
            # A capture allows no copy of the inputs, and a kernel's first run may load or allocate.
            lease = site.lease = self._verdicts.ask(
                call, bool(site.lease and site.lease.repeatable)
            )
            if lease.route == daemon.ISOLATED or (lease.route and not site.has_run_kernel):
                return Choice("reference", "capturing", lease)
        else:
            must_wait = bool(held and held.route == "leased" and not site.has_run_kernel)
            lease = site.lease = self._verdicts.obtain(
                call, site.lease, args, kwargs, in_checkpoint=in_checkpoint, must_wait=must_wait
            )
        if lease.notes.get("scalars_fixed"):
            self._scalars.fix()
        return self._choice_of(site, lease)

    def _choice_of(self, site: Site, lease: Lease) -> Choice:
        class_keys = site.call.class_keys
        if class_keys in self._raised:
            return Choice("reference", "launch_fault", lease)
        if lease.route != daemon.DECLINED:
            self._refusals.pop(class_keys, None)
            return Choice("leased" if lease.route == daemon.LEASED else "isolated", "", lease)
        if not lease.lacks_verdict:
            self._refusals[class_keys] = lease.reason
            return Choice("reference", lease.reason, lease)

        why = lease.detail.encode() if lease.reason == "no_daemon" else None
        self._session.native.shim.ovd_torch_note_no_verdict(why)
        is_refused = class_keys in self._refusals or "operator" in self._refusals.values()
        expects_verdict = lease.is_pending and not self._session.trials.trouble()
        if self._is_library and not is_refused and not expects_verdict:
            return Choice("stock", lease.reason, lease)
        return Choice("reference", lease.reason, lease)

    def _keep(self, site: Site, held: Choice, wanted: Choice, in_checkpoint: bool) -> Choice:
        """
        A step keeps what it has run, so that a recomputation gives the same bits. It loses a kernel
        at once, unless a checkpoint would then raise an error for saving other tensors.
        """
        if held.is_like(wanted):
            return wanted
        shim = self._session.native.shim
        if not held.runs_kernel:
            shim.ovd_torch_note_outdated(False)
            return held
        if site.call.needs_grad and _has_saved_tensor_hooks():
            shim.ovd_torch_note_outdated(True)
            return held
        if in_checkpoint or torch.are_deterministic_algorithms_enabled():
            self._session.warn_once(
                f"ovd has had to change what serves {self._pair.name}, so a recomputation or a "
                f"deterministic run may not give the same bits: {wanted.lease.detail}"
            )
        return wanted

    def _run(self, site: Site, choice: Choice, args: Args, kwargs: Kwargs, lasts: bool) -> Any:
        """If the choice `lasts`, the shim serves such calls from now on."""
        pair, call, lease = self._pair, site.call, choice.lease
        assert call.device
        if choice.route == "isolated":
            return self._run_isolated(site, lease, args, kwargs)

        is_leased, is_capturing = choice.route == "leased", _is_capturing(call.device)
        entry = Entry(
            lease=lease.address,
            tally=ctypes.pointer(registry.tally(pair.name, choice.route, choice.reason)),
            first_step=site.settled_since(choice),
            first_recomputed_step=max(
                each.settled_since(choice) for each in (site, *self._by_sizes[call.sizes])
            ),
            calls_left=0 if is_leased else NEVER,
            is_leased=is_leased,
            gpu=call.device.index if call.device.type == "cuda" else daemon.HOST,
            needs_contiguous_gradients=lease.notes.get("contiguous_gradients", False),
        )
        target = pair.kernel if choice.runs_kernel else pair.reference
        answer = (ctypes.addressof(entry), target, site, entry, lease)
        launch = functools.partial(self._call_with, answer, args, kwargs)
        # The shim cannot tell one dispatch mode from another, and some of them trace.
        if lasts and not is_capturing and not torch._C._len_torch_dispatch_stack():
            site.replace_entry(entry)
            self._answers[site.key] = answer
        if not is_leased or is_capturing:
            return launch()
        if not site.has_run_kernel:
            tuning.adopt(lease.notes.get("tuning"), call.keys)
            site.has_run_kernel = True
        result, entry.calls_left = self._session.audits.run(pair, lease, call, args, kwargs, launch)
        return result

    def _run_isolated(self, site: Site, lease: Lease, args: Args, kwargs: Kwargs) -> Any:
        pair, session = self._pair, self._session
        if "fault report" in lease.detail:
            session.warn_once(
                f"ovd runs {pair.name} in another process, which is slow: {lease.detail}"
            )
        was_run, result = isolated.run_isolated(
            session.trials,
            lease.call,
            pair,
            site.call,
            lease.settings,
            lease.notes,
            args,
            kwargs,
        )
        if was_run:
            lease.count()
            registry.tally(pair.name, "isolated", "").value += 1
            return result
        site.lease = self._verdicts.ask(site.call, lease.repeatable)
        registry.tally(pair.name, "reference", site.lease.reason or "error").value += 1
        return pair.reference(*args, **kwargs)

    def _recover(self, error: BaseException, answer: Answer, args: Args, kwargs: Kwargs) -> Any:
        """Answers a call whose kernel has raised. If the reference does too, nothing is denied."""
        name, (_, _, site, _, lease) = self._pair.name, answer
        if not isinstance(error, Exception) or isinstance(error, _JOBS_OWN):
            raise error
        # A kernel that writes to its arguments may have spoilt them.
        can_answer = not lease.notes.get("writes")
        result = self._pair.reference(*args, **kwargs) if can_answer else None

        # The error's message may quote the job's values, which a denial must not keep.
        detail = f"in service, on {site.call.text}: the kernel raised {type(error).__name__}"
        evidence = "".join(traceback.format_tb(error.__traceback__, limit=-8))
        verdict = Verdict("launch_fault", detail, evidence, live=True)
        script = repro.script(self._pair, site.call, None, None, verdict)
        self._answers.pop(site.key, None)
        try:
            with daemon.Connection(self._session.native.socket) as connection:
                connection.report(lease.call, dataclasses.replace(verdict, script=script))
        except daemon.DaemonError:
            self._raised.add(site.call.class_keys)
        if not can_answer:
            raise error
        registry.tally(name, "leased", "").value -= 1
        registry.tally(name, "reference", "launch_fault").value += 1
        self._session.warn_once(f"ovd: {name} raised {error!r}, so its reference ran")
        return result


def run_unguarded(pair: Pair, is_library: bool, reason: str, args: Args, kwargs: Kwargs) -> Any:
    """Serves a call that can have no verdict."""
    registry.tally(pair.name, "stock" if is_library else "reference", reason).value += 1
    return (pair.kernel if is_library else pair.reference)(*args, **kwargs)
