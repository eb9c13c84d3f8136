"""The job's side of an isolated call, whose kernel runs in a worker on copies of its tensors."""

import contextlib
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ovd.torch._guard import daemon
from ovd.torch._guard.calls.call_class import Call, leaves, rebuild
from ovd.torch._guard.data import inputs
from ovd.torch._guard.functions import sending
from ovd.torch._guard.records import (
    Args,
    ClassName,
    GuardError,
    Kwargs,
    Pair,
    Settings,
    Verdict,
    may_change_state,
)
from ovd.torch._guard.scripts import repro
from ovd.torch._guard.workers import isolated_call, packing
from ovd.torch._guard.workers.isolated_call import Attach, Inputs, Outputs
from ovd.torch._guard.workers.trials import Trials

# The leases whose kernels have failed, or cannot be isolated. A step may go on holding such a
# lease, and must not wait for each call to fail.
_failed: weakref.WeakSet[ClassName] = weakref.WeakSet()


@dataclass(frozen=True)
class _Kernel:
    trials: Trials
    name: ClassName
    pair: Pair
    sent: bytes
    call: Call
    settings: Settings

    def run(self, given: Inputs) -> Any:
        """Runs a pass in the worker. None if it was not run, or has failed and been reported."""
        if self.name in _failed:
            return None
        done, answer = self.trials.run_call(self.name, self.sent, self.call, given, self.settings)
        if done.error is not None:
            _failed.add(self.name)
        elif done.verdict and done.verdict.reason not in ("", "pending"):
            _failed.add(self.name)
            self._report(done.verdict, given)
        return answer

    def _report(self, verdict: Verdict, given: Inputs) -> None:
        # The class has compiled in time before, in its trial.
        reasons = {"compile_timeout": "launch_timeout", "compile_error": "launch_fault"}
        verdict = replace(verdict, reason=reasons.get(verdict.reason, verdict.reason), live=True)
        with contextlib.suppress(RuntimeError, MemoryError), torch._C._DisableTorchDispatch():
            others = leaves(given.args, given.kwargs)
            arguments = isolated_call.merge(packing.unpack(given.tensors), others)
            values = inputs.snapshot(self.call, *rebuild(given.args, given.kwargs, arguments))
            script = repro.script(self.pair, self.call, values, None, verdict)
            verdict = replace(verdict, script=script)
        with (
            contextlib.suppress(daemon.DaemonError),
            daemon.Connection(self.trials.socket) as client,
        ):
            client.report(self.name, verdict)


class _Isolated(torch.autograd.Function):
    """
    Saves the arguments in host memory, as they were before the call. `links` stand for those that
    need gradients, so the job may overwrite or free the arguments themselves.
    """

    @staticmethod
    def forward(
        ctx: Any,
        kernel: _Kernel,
        given: Inputs,
        outputs: Outputs,
        indices: list[int],
        *links: Tensor,
    ) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(given.tensors.as_tensor(), *links)
        ctx.kernel, ctx.indices = kernel, indices
        ctx.given = replace(given, tensors=replace(given.tensors, data=bytearray()))
        tensors = packing.unpack(outputs.tensors)
        flagged = zip(tensors, outputs.differentiable, strict=True)
        ctx.mark_non_differentiable(*(t for t, flag in flagged if t is not None and not flag))
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        kernel, (saved, *links) = ctx.kernel, ctx.saved_tensors
        tensors = replace(ctx.given.tensors, data=bytearray(len(saved)))
        tensors.as_tensor().copy_(saved)
        given = replace(ctx.given, tensors=tensors)
        # The gradients of a worker cannot be differentiated again.
        create_graph = torch.is_grad_enabled()
        if not create_graph and (
            answer := kernel.run(replace(given, gradients=packing.pack(gradients)))
        ):
            return None, None, None, None, *packing.unpack(answer)
        sources = dict(zip(ctx.indices, links, strict=True)) if create_graph else {}
        reference = kernel.pair.reference
        found = isolated_call.backward(
            reference, kernel.call, given, gradients, sources, create_graph
        )
        return None, None, None, None, *found


def _deliver(kernel: _Kernel, given: Inputs, outputs: Outputs, arguments: list[Any]) -> Any:
    """Makes the result from the outputs, and writes to the arguments as the kernel did."""
    if any(outputs.differentiable) and torch.is_grad_enabled():
        layouts = kernel.call.tensors.items()
        indices = [i for i, each in layouts if each.requires_grad and each.same_as == i]
        links = [
            Attach.apply(arguments[i], isolated_call.placeholder(arguments[i]))  # type: ignore[no-untyped-call]
            for i in indices
        ]
        tensors = list(_Isolated.apply(kernel, given, outputs, indices, *links))  # type: ignore[no-untyped-call]
    else:
        tensors = packing.unpack(outputs.tensors)
    for index, (output, was_recorded, is_new_version) in outputs.writes.items():
        argument = arguments[index]
        if was_recorded:
            argument.copy_(tensors[output])
        else:
            (argument.detach() if is_new_version else argument.data).copy_(tensors[output].detach())
        tensors[output] = argument
    others = leaves((outputs.result,), {})
    return rebuild((outputs.result,), {}, isolated_call.merge(tensors[: len(others)], others))[0][0]


def run_isolated(
    trials: Trials,
    name: ClassName,
    pair: Pair,
    call: Call,
    settings: Settings,
    notes: dict[str, Any],
    args: Args,
    kwargs: Kwargs,
) -> tuple[bool, Any]:
    """
    Returns True and the result. False means that the kernel was not run, or has failed and been
    reported. The arguments are then unchanged, and the caller runs the reference.
    """
    # A worker would update only its own copies of what the functions hold.
    if may_change_state(notes):
        return False, None
    arguments = leaves(args, kwargs)
    tensors, others = isolated_call.split(arguments)
    try:
        with torch._C._DisableTorchDispatch():
            # The kernel is sent each time, since what it refers to may have changed.
            kernel = _Kernel(trials, name, pair, sending.dumps(pair), call, settings)
            packed = packing.pack(tensors)
    except (GuardError, MemoryError):
        return False, None
    given = Inputs(*rebuild(args, kwargs, others), packed, notes)
    outputs = kernel.run(given)
    # A checkpoint needs the same tensors to be saved in both its passes, whatever has failed.
    if (
        not outputs
        and call.modes.grad
        and torch._C._autograd._top_saved_tensors_default_hooks(True)
    ):
        with contextlib.suppress(GuardError), torch._C._DisableTorchDispatch():
            outputs = isolated_call.forward(pair.reference, call, given, contextlib.nullcontext())
    if not outputs:
        return False, None
    with torch._C._DisableTorchDispatch():
        return True, _deliver(kernel, given, outputs, arguments)
