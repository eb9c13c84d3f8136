"""
Runs either pass of a call on copies of its tensors: the kernel in a worker, or in its place the
reference in the job.

A call's *outputs* are the leaves of its result, and then the leaves of its arguments, since it may
write to those. The backward pass repeats the forward one, so a worker keeps nothing between calls.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ovd.torch._guard.calls.call_class import Call, leaves, modes, rebuild
from ovd.torch._guard.checks.trial import Monitor
from ovd.torch._guard.functions import sending, tuning
from ovd.torch._guard.records import Args, Function, GuardError, Kwargs, Pair
from ovd.torch._guard.workers import packing
from ovd.torch._guard.workers.packing import Packed

# A call is expected to hold this many times the bytes that it is sent.
_MEMORY_FACTOR = 4
_MAX_KNOWN_CALLS = 10_000


@dataclass
class _Loaded:
    sent: bytes
    pair: Pair
    # The calls that it has run, and so need not compile for again.
    known_calls: set[object] = field(default_factory=set)


# A worker's guards, by name.
_loaded: dict[str, _Loaded] = {}


@dataclass(frozen=True)
class Inputs:
    # The arguments, with None in place of each tensor.
    args: Args
    kwargs: Kwargs
    tensors: Packed
    # Those of the class's proof.
    notes: dict[str, Any]
    # Only for a backward pass: one for each output.
    gradients: Packed | None = None


@dataclass(frozen=True)
class Outputs:
    # With None in place of each tensor.
    result: Any
    # Of the arguments, only those that were written to and not returned.
    tensors: Packed
    differentiable: list[bool]
    # For each argument that was written to: the output that has its value, whether autograd
    # recorded the write, and whether it counted as a new version.
    writes: dict[int, tuple[int, bool, bool]]


class Attach(torch.autograd.Function):
    """Gives `value`, whose gradient goes to `source`. Unlike a leaf, it may be written to."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return packing.alias(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def placeholder(like: Tensor) -> Tensor:
    """It has the sizes of `like`, and takes no memory."""
    return like.detach().new_zeros(()).expand(like.shape)


def split(values: Sequence[Any]) -> tuple[list[Tensor | None], list[Any]]:
    """The tensors, and the other values. Each list has None in place of the other's."""
    tensors = [value if isinstance(value, Tensor) else None for value in values]
    return tensors, [None if isinstance(value, Tensor) else value for value in values]


def merge(tensors: Sequence[Tensor | None], others: Sequence[Any]) -> list[Any]:
    return [other if each is None else each for each, other in zip(tensors, others, strict=True)]


def _restore(call: Call, inputs: Inputs, sources: dict[int, Tensor]) -> list[Any]:
    """The arguments' leaves. Adds any missing `sources`, which get those leaves' gradients."""
    values = merge(packing.unpack(inputs.tensors), leaves(inputs.args, inputs.kwargs))
    for index, layout in call.tensors.items():
        if layout.same_as != index:
            values[index] = values[layout.same_as]
        elif layout.requires_grad and call.modes.grad:
            source = sources.setdefault(index, placeholder(values[index]).requires_grad_())
            values[index] = Attach.apply(source, values[index])  # type: ignore[no-untyped-call]
        elif layout.requires_grad:
            values[index].requires_grad_()
    return values


def _evaluate(function: Function, inputs: Inputs, values: list[Any]) -> Any:
    args, kwargs = rebuild(inputs.args, inputs.kwargs, values)
    return function(*args, **kwargs)


@contextlib.contextmanager
def _as_in_the_call(call: Call) -> Iterator[None]:
    """A checkpoint around the call must not count what is saved here."""
    with modes(call), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        yield


def _history(tensor: Tensor) -> tuple[object, int]:
    return tensor.grad_fn, 0 if tensor.is_inference() else tensor._version


def _reaches_other_leaves(outputs: Sequence[Tensor | None], sources: dict[int, Tensor]) -> bool:
    own = {id(source) for source in sources.values()}
    waiting = [each.grad_fn for each in outputs if each is not None]
    seen = set()
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and id(node.variable) not in own:
                return True
            waiting += [child for child, _ in node.next_functions]
    return False


def forward(
    function: Function, call: Call, inputs: Inputs, stage: AbstractContextManager[None]
) -> Outputs:
    """The function runs inside `stage`."""
    sources: dict[int, Tensor] = {}
    with _as_in_the_call(call):
        values = _restore(call, inputs, sources)
        before = {index: _history(values[index]) for index in call.tensors}
        with stage:
            result = _evaluate(function, inputs, values)
    outputs, others = split(leaves((result,), {}))
    count, written, writes = len(outputs), inputs.notes.get("writes", ()), {}
    outputs += [None] * len(values)
    for index, (node, version) in before.items():
        value = values[index]
        new_node, new_version = _history(value)
        if call.tensors[index].same_as == index and (index in written or new_version != version):
            output = next((i for i in range(count) if outputs[i] is value), count + index)
            outputs[output] = value
            writes[index] = (output, new_node is not node, new_version != version)
    if _reaches_other_leaves(outputs, sources):
        raise GuardError("a tensor that is not an argument needs a gradient")
    differentiable = [each is not None and each.requires_grad for each in outputs]
    (result,), _ = rebuild((result,), {}, others)
    return Outputs(result, packing.pack(outputs), differentiable, writes)


def backward(
    function: Function,
    call: Call,
    inputs: Inputs,
    gradients: Sequence[Tensor | None],
    sources: dict[int, Tensor],
    create_graph: bool = False,
) -> list[Tensor | None]:
    """The gradient of each argument that needs one, in order."""
    assert call.device
    with _as_in_the_call(call):
        values = _restore(call, inputs, sources)
        outputs = [*leaves((_evaluate(function, inputs, values),), {}), *values]
        pairs = [
            (output, gradient)
            for output, gradient in zip(outputs, gradients, strict=True)
            if gradient is not None and output.requires_grad
        ]
        if not pairs:
            return [None] * len(sources)
        roots, given = zip(*pairs, strict=True)
        with torch.autocast(call.device.type, enabled=False):
            found = torch.autograd.grad(
                roots, list(sources.values()), given, create_graph=create_graph, allow_unused=True
            )
    return list(found)


def _run_pass(
    function: Function, call: Call, inputs: Inputs, stage: AbstractContextManager[None]
) -> Outputs | Packed:
    if inputs.gradients is None:
        return forward(function, call, inputs, stage)
    gradients = packing.unpack(inputs.gradients)
    with stage:
        found = backward(function, call, inputs, gradients, {})
    # Autograd adds to a gradient in place if it sees no other owner, so none may share memory.
    return packing.pack([None if each is None else each.clone() for each in found])


def run(name: str, sent: bytes, call: Call, inputs: Inputs, monitor: Monitor) -> Outputs | Packed:
    """Runs the kernel, in a worker. Returns the outputs, or the gradients."""
    if name not in _loaded or _loaded[name].sent != sent:
        _loaded[name] = _Loaded(sent, sending.loads(sent))
    pair, known_calls = _loaded[name].pair, _loaded[name].known_calls
    is_backward = inputs.gradients is not None
    key = (call.keys, repr((inputs.args, inputs.kwargs)), is_backward)
    text = f"in service, in the {'backward' if is_backward else 'forward'} pass of {call.text}"

    @contextlib.contextmanager
    def stage(kind: str) -> Iterator[None]:
        with monitor.stage(kind, text):
            yield
            if call.device and call.device.type == "cuda":
                torch.cuda.synchronize()

    def run_kernel() -> Outputs | Packed:
        kind = "launch" if key in known_calls else "compile"
        return _run_pass(pair.kernel, call, inputs, stage(kind))

    if key not in known_calls:
        tuning.adopt(inputs.notes.get("tuning"), call.keys)
    size = len(inputs.tensors.data) + len(inputs.gradients.data if inputs.gradients else b"")
    if size > monitor.memory_limit or not monitor.reserve(
        min(_MEMORY_FACTOR * size, monitor.memory_limit)
    ):
        raise MemoryError(f"there is no room for a copy of the call's {size} bytes")
    try:
        answer = None
        with contextlib.suppress(torch.OutOfMemoryError):
            answer = run_kernel()
        if answer is None:
            monitor.reserve(monitor.memory_limit)
            answer = run_kernel()
    except (torch.AcceleratorError, torch.OutOfMemoryError):
        raise
    except Exception:
        # If the reference raises too, the arguments are to blame, and its exception is reported.
        _run_pass(pair.reference, call, inputs, stage("reference"))
        raise
    if len(known_calls) >= _MAX_KNOWN_CALLS:
        known_calls.clear()
    known_calls.add(key)
    return answer
