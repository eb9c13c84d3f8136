"""
Decides what serves each call of a guard, and runs it. Calls enter shim/guard.cpp, which comes here
only if it has no answer that still holds.
"""

import ctypes
import dataclasses
import functools
import traceback
from typing import Any

import torch
from torch._C import _TorchDispatchModeKey
from torch.utils.checkpoint import CheckpointError, _StopRecomputationError

from ovd.torch._guard import daemon
from ovd.torch._guard.calls import call_class
from ovd.torch._guard.calls.arguments import leaves
from ovd.torch._guard.daemon import Lease
from ovd.torch._guard.functions import identity, tuning, wrappers
from ovd.torch._guard.records import Args, Function, GuardError, Kwargs, Pair, Verdict
from ovd.torch._guard.scripts import repro
from ovd.torch._guard.serving import registry, signatures
from ovd.torch._guard.serving.session import Session
from ovd.torch._guard.serving.site import NEVER, Answer, Choice, Entry, Site
from ovd.torch._guard.serving.verdicts import Verdicts
from ovd.torch._guard.workers import isolated

_TRACING_MODES = tuple(_TorchDispatchModeKey.__members__.values())

# These pass through a kernel, and are not its failure.
_JOBS_OWN = (torch.OutOfMemoryError, MemoryError, CheckpointError, _StopRecomputationError, Warning)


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


def _is_in_checkpoint_hooks() -> bool:
    """Whether a checkpoint is counting the tensors that are saved, in either of its passes."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return bool(hooks) and getattr(hooks[0], "__module__", "") == CheckpointError.__module__


def _innermost_entry(kernel: Function) -> Function:
    """The kernel without the Python wrappers that do nothing for a call that has a class."""
    # An adapter's wrapper, which only Dynamo or a worker needs, names what it would call.
    direct: Any = getattr(kernel, "__ovd_direct__", kernel)
    # In these releases Function.apply is Python, and has work only for torch.func or setup_context.
    if wrappers.is_apply(direct) and torch.__version__.startswith(("2.10.", "2.11.")):
        function, base = direct.__self__, torch.autograd.Function
        is_pytorchs = direct.__func__.__globals__ is vars(torch.autograd.function)
        if is_pytorchs and function.setup_context is base.setup_context:
            direct = super(base, function).apply
    return direct  # type: ignore[no-any-return]


def _digest(args: Args, kwargs: Kwargs) -> str:
    """Tells a call from others of the same sizes, and is the same when it is recomputed."""
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        tensors = (each for each in leaves(args, kwargs) if isinstance(each, torch.Tensor))
        return repr([each.flatten()[:: each.numel() // 64 + 1].tolist() for each in tensors])


class Dispatcher:
    """
    Serves one guard in one session. With `is_library`, the job would run the kernel even without
    ovd, so it still does where there can be no verdict.
    """

    def __init__(self, pair: Pair, session: Session, is_library: bool) -> None:
        self._pair, self._session, self._is_library = pair, session, is_library
        code = identity.identity(pair)
        self._sites = sites = session.sites(pair.name, code, is_library)
        self._refusals = session.refusals(pair.name, code) if is_library else None
        self._verdicts = Verdicts(pair, code, session, self._refusals, sites.first_asked)

        mask, kernel = sites.scalars.mask, _innermost_entry(pair.kernel)
        state = (sites.answers, mask, self._decide, self._recover, kernel, pair.reference)
        new_function = session.native.shim.ovd_torch_new_guard_function
        self.call: Function = new_function(ctypes.py_object(state), False)
        self._call_with: Function = new_function(ctypes.py_object(state), True)

    def close(self) -> None:
        """Ends a cycle of references, which would keep the tensors that the functions hold."""
        del self.call, self._call_with

    def renew_leases(self) -> None:
        for site in self._sites.all():
            if site.lease and not site.lease.is_current():
                site.lease = self._verdicts.ask(site.call, site.lease.repeatable)

    def await_verdicts(self, deadline: float) -> bool:
        self.renew_leases()
        complete = True
        for site in self._sites.all():
            if site.lease and site.lease.is_pending:
                try:
                    site.lease = self._verdicts.wait(site.call, site.lease, deadline, None)
                except GuardError:
                    if not self._is_library:
                        raise
                self._sites.withdraw_answers(site)
            complete &= not site.lease or (site.lease.is_answer and not site.lease.is_pending)
        return complete

    def is_proven(self, args: Args, kwargs: Kwargs, waits: bool) -> bool:
        """
        Whether the call has a lease. With `waits`, this waits for its trial, and a kernel that is
        right but slower counts as proven too.
        """
        try:
            call = call_class.describe(
                args, kwargs, self._pair.options, self._sites.scalars.varying
            )
            if call.device is None:
                return False
            if waits and not _is_capturing(call.device):
                lease = self._verdicts.obtain(
                    call, None, args, kwargs, in_checkpoint=True, must_wait=True
                )
            else:
                lease = self._verdicts.ask(call, torch.are_deterministic_algorithms_enabled())
        except (TypeError, GuardError):
            return False
        return lease.route == daemon.LEASED or (waits and lease.reason == "slower")

    def _decide(
        self, args: Args, kwargs: Kwargs, key: bytes, step: int, in_checkpoint: int, recomputed: int
    ) -> Any:
        sites, mask = self._sites, self._sites.scalars.mask.value
        try:
            site = None if _is_traced() else self._site_of(args, kwargs, key)
        except (TypeError, GuardError) as error:
            self._excuse(error)
            site = None
        if site:
            # The shim's key leaves out the arguments that vary, which tell rivals apart.
            has_rivals = bool(step and sites.rivals(site, step))
            if has_rivals:
                site = sites.first_to_serve(site, step, leaves(args, kwargs))
            held = self._held(site, step, bool(recomputed), args, kwargs)
            wanted = self._ask(site, held, args, kwargs, bool(in_checkpoint))
        if sites.scalars.mask.value != mask:
            sites.answers.clear()
            return self.call(args, kwargs)
        if not site:
            return registry.run_unguarded(self._pair, self._is_library, "unsupported", args, kwargs)

        choice = self._keep(site, held, wanted, bool(in_checkpoint)) if held else wanted
        # A recomputation may itself be recomputed, in a checkpoint within a reentrant one.
        if not (recomputed and held) and site.record(step, choice):
            sites.withdraw_answers(*sites.of_same_sizes(site))
        lasts = choice is wanted and not has_rivals
        return self._run(site, choice, args, kwargs, key if lasts else None)

    def _excuse(self, error: Exception) -> None:
        """Call it while `error` is handled. Wrong use raises only if the job made the guard."""
        if not self._is_library:
            raise
        self._session.warn_once(f"{error}. {self._pair.name} runs unguarded")

    def _site_of(self, args: Args, kwargs: Kwargs, key: bytes) -> Site | None:
        """None if the call cannot be tried, or has shown that some argument varies."""
        if site := self._sites.find(key):
            return site
        scalars = self._sites.scalars
        call = call_class.describe(args, kwargs, self._pair.options, scalars.varying)
        signatures.check_call(self._pair, args, kwargs)
        if call.device is None or not key or scalars.observe(call):
            return None
        return self._sites.add(key, call)

    def _held(
        self, site: Site, step: int, recomputed: bool, args: Args, kwargs: Kwargs
    ) -> Choice | None:
        """What this step has already run for the call, or for the one that it recomputes."""
        if not step:
            return None
        sites = [site]
        if recomputed:
            sites = self._sites.recomputed_by(site, leaves(args, kwargs), _has_saved_tensor_hooks())
        return next((choice for each in sites if (choice := each.choice_in(step))), None)

    def _ask(
        self, site: Site, held: Choice | None, args: Args, kwargs: Kwargs, in_checkpoint: bool
    ) -> Choice:
        """What the daemon would have serve the call now."""
        call = site.call
        assert call.device
        if is_capturing := _is_capturing(call.device):
            # A capture allows no copy of the inputs, so no trial can be asked for.
            lease = site.lease = self._verdicts.ask(
                call, bool(site.lease and site.lease.repeatable)
            )
        else:
            must_wait = bool(held and held.route == "leased" and not site.has_run_kernel)
            try:
                lease = site.lease = self._verdicts.obtain(
                    call, site.lease, args, kwargs, in_checkpoint=in_checkpoint, must_wait=must_wait
                )
            except (TypeError, GuardError) as error:
                self._excuse(error)
                lease = self._verdicts.ask(call, False)
                return self._without_verdict(site, lease, "unsupported", is_coming=False)
        if not call_class.is_covered(call, lease.notes):
            site.call, site.lease = call_class.with_exact_axes(call), None
            return self._ask(site, held, args, kwargs, in_checkpoint)
        # A kernel's first run may load or allocate.
        can_be_captured = lease.route == daemon.LEASED and site.has_run_kernel
        if is_capturing and lease.route != daemon.DECLINED and not can_be_captured:
            return Choice("reference", "capturing", lease)
        if lease.notes.get("scalars_fixed"):
            self._sites.scalars.fix()
        return self._choice_of(site, lease)

    def _choice_of(self, site: Site, lease: Lease) -> Choice:
        if reason := self._session.unreported_failure(lease.call, site.call.class_keys):
            return Choice("reference", reason, lease)
        if self._refusals:
            self._refusals.note(site.call.class_keys, lease)
        if lease.route != daemon.DECLINED:
            return Choice("leased" if lease.route == daemon.LEASED else "isolated", "", lease)
        if not lease.lacks_verdict:
            return Choice("reference", lease.reason, lease)

        why = lease.detail.encode() if lease.reason == "no_daemon" else None
        self._session.native.shim.ovd_torch_note_no_verdict(why)
        is_coming = lease.is_pending and not self._session.trials.trouble()
        return self._without_verdict(site, lease, lease.reason, is_coming)

    def _without_verdict(self, site: Site, lease: Lease, reason: str, is_coming: bool) -> Choice:
        if self._refusals and self._refusals.admit(site.call.class_keys, lease, is_coming):
            return Choice("stock", reason, lease)
        return Choice("reference", reason, lease)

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

    def _run(
        self, site: Site, choice: Choice, args: Args, kwargs: Kwargs, key: bytes | None
    ) -> Any:
        """With a `key`, the shim serves such calls from now on."""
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
                each.settled_since(choice) for each in (site, *self._sites.of_same_sizes(site))
            ),
            calls_left=0 if is_leased else NEVER,
            is_leased=is_leased,
            runs_kernel=choice.runs_kernel,
            gpu=call.device.index if call.device.type == "cuda" else daemon.HOST,
            may_compile=not site.has_run_kernel,
            needs_contiguous_gradients=lease.notes.get("contiguous_gradients", False),
        )
        answer = (entry, site, lease)
        launch = functools.partial(self._call_with, answer, args, kwargs)
        # The shim cannot tell one dispatch mode from another, and some of them trace.
        if key and not is_capturing and not torch._C._len_torch_dispatch_stack():
            self._sites.leave_answer(key, answer)
        if not is_leased or is_capturing:
            return launch()
        if not site.has_run_kernel:
            tuning.adopt(lease.notes.get("tuning"), call.keys)
            self._session.trials.note_leased(lease.call, call, lease.notes)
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
        try:
            if isinstance(error, Exception) and not isinstance(error, _JOBS_OWN):
                is_answered, result = self._answer_failure(error, answer, args, kwargs)
                if is_answered:
                    return result
            raise error
        finally:
            # The traceback holds this frame. A cycle would keep the call's tensors alive.
            del error

    def _answer_failure(
        self, error: Exception, answer: Answer, args: Args, kwargs: Kwargs
    ) -> tuple[bool, Any]:
        pair, (_, site, lease) = self._pair, answer
        # A kernel that writes to its arguments, or to its state, may have spoilt them.
        can_answer = not lease.notes.get("writes") and not lease.notes.get("held", {}).get(
            "changes"
        )
        if can_answer and site.call.needs_grad and _is_in_checkpoint_hooks():
            # Both passes must save the same tensors. So the reference takes only a call that fails
            # every time, and in a recomputation only one that it took in the forward pass.
            try:
                return True, pair.kernel(*args, **kwargs)
            except _JOBS_OWN:
                raise
            except Exception:
                inputs = _digest(args, kwargs)
            if torch._C._current_graph_task_id() < 0:
                self._sites.failed_inputs.add(inputs)
            can_answer = inputs in self._sites.failed_inputs
        result = pair.reference(*args, **kwargs) if can_answer else None

        # The error's message may quote the job's values, which a denial must not keep.
        detail = f"in service, on {site.call.text}: the kernel raised {type(error).__name__}"
        evidence = "".join(traceback.format_tb(error.__traceback__, limit=-8))
        verdict = Verdict("launch_fault", detail, evidence, live=True)
        verdict = dataclasses.replace(
            verdict, script=repro.script(pair, site.call, None, None, verdict, notes=lease.notes)
        )
        self._session.report_failure(lease.call, site.call.class_keys, verdict)
        if can_answer:
            registry.tally(pair.name, "leased", "").value -= 1
            registry.tally(pair.name, "reference", "launch_fault").value += 1
            self._session.warn_once(f"ovd: {pair.name} raised {error!r}, so its reference ran")
        return can_answer, result
