"""Test-runs an experts module forward and backward on the CPU, with no effect on the job."""

import heapq
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._decomp import decompositions
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_Result = TypeVar("_Result")
_aten = torch.ops.aten
_PRODUCTS = (_aten.mm.default, _aten.bmm.default, _aten.addmm.default)


class RefusedError(Exception):
    """The probed code does something that a probe must not. The message is a reason for users."""


def _grouped_product(a: Tensor, b: Tensor, offs: Tensor, *_: None) -> Tensor:
    x, y = a.double(), b.double()
    out = x.new_zeros((*(offs.shape if b.dim() == 2 else ()), a.shape[0], b.shape[-1]))
    for group, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        if start < end and b.dim() == 2:
            out[group] = x[:, start:end] @ y[start:end]
        elif start < end:
            out[start:end] = x[start:end] @ y[group]
    return out.to(a.dtype)


def _rms_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    squares = x.float().square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    rstd = (squares + (torch.finfo(torch.float32).eps if eps is None else eps)).rsqrt()
    return (x * rstd * (1 if weight is None else weight)).to(x.dtype), rstd


# Plain versions of ops that would reach ovd, be counted in stats(), and be sent to the daemon.
_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "ovd::experts_mm": _grouped_product,
    "aten::_grouped_mm": _grouped_product,
    "aten::_fused_rms_norm": _rms_norm,
    "aten::_fused_rms_norm_backward": decompositions._fused_rms_norm_backward,
}


class _Confined(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Keeps a probe's ops away from the job's random numbers, its devices, and ovd."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise RefusedError("it draws random numbers")
        given = (*args, *kwargs.values())
        for each in itertools.chain(given, *(each for each in given if isinstance(each, list))):
            device = each.device if isinstance(each, Tensor) else each
            if isinstance(device, torch.device) and device.type != "cpu":
                raise RefusedError("its code does not run on the CPU")
        if substitute := _SUBSTITUTES.get(func.name()):
            return substitute(*args, **kwargs)
        if func.namespace in ("ovd", "c10d", "_c10d_functional"):
            raise RefusedError(f"it calls {func.name()}")
        if func in _PRODUCTS:
            # The job may have lowered the precision of f32 products, for every thread.
            return func(*(each.double() for each in args), **kwargs).to(args[0].dtype)
        return func(*args, **kwargs)


class _NoGradientHooks(TorchFunctionMode):
    """Refuses hooks on gradients, which gradients() would not run."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.register_hook:
            raise RefusedError("it puts a hook on a gradient")
        return func(*args, **kwargs or {})


def run_confined(work: Callable[[], _Result]) -> _Result:
    """
    Runs `work` on a new thread, which has none of the caller's modes: no_grad, inference mode,
    autocast, the default device, a checkpoint's hooks, tracing and fake tensors are all per thread.
    """
    results: list[_Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            # Not `with`, which also sets flags that all threads share. PyTorch 2.10 crashes if the
            # stack has the only reference to a mode that it pops.
            mode = _Confined()  # type: ignore[no-untyped-call]
            torch._C._push_on_torch_dispatch_stack(mode)
            try:
                with _NoGradientHooks():
                    results.append(work())
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="ovd-probe")
    thread.start()
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]


def _apply(node: Any, given: dict[int, Tensor]) -> list[tuple[tuple[Any, int], Tensor | None]]:
    """Runs one node of the autograd graph. Returns each edge that leaves it, with its gradient."""
    gradients = [
        given[i] if i in given else torch.zeros(each.shape, dtype=each.dtype, device="cpu")
        for i, each in enumerate(node._input_metadata)
    ]
    is_python = isinstance(node, torch.autograd.function.BackwardCFunction)
    results = node.apply(*gradients) if is_python else node(*gradients)
    results = results if isinstance(results, tuple) else (results,)
    edges = node.next_functions
    if is_python:
        # It gives a result for each argument, but has edges only for tensors.
        results = itertools.compress(results, node.needs_input_grad)
        edges = [edge for edge in edges if edge[0] is not None]
    return list(zip(edges, results, strict=True))


def gradients(output: Tensor, dy: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    """
    As torch.autograd.grad, with zeros for a leaf that is not used. Autograd's engine would start
    the CUDA driver and a thread for each GPU, after which the job could neither choose its GPUs nor
    train in a forked child. So this calls the graph's nodes itself, the newest first.
    """
    found = {id(leaf): torch.zeros_like(leaf) for leaf in leaves}
    waiting: dict[Any, dict[int, Tensor]] = {}
    queue: list[tuple[int, int, Any]] = []

    def send(node: Any, slot: int, gradient: Tensor) -> None:
        wanted = node._input_metadata[slot]
        gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
        if isinstance(node, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
            if id(node.variable) in found:
                found[id(node.variable)] += gradient
            return
        if node not in waiting:
            heapq.heappush(queue, (-node._sequence_nr(), id(node), node))
        given = waiting.setdefault(node, {})
        given[slot] = given[slot] + gradient if slot in given else gradient

    with torch.no_grad():
        if output.grad_fn is not None:
            send(output.grad_fn, output.output_nr, dy)
        while queue:
            node = heapq.heappop(queue)[2]
            for (target, slot), gradient in _apply(node, waiting.pop(node)):
                if target is not None and gradient is not None:
                    send(target, slot, gradient)
    return list(found.values())
