"""
The ops that stand for a guard in a compiled graph.

In training, the forward op keeps the autograd graph of the eager guard, and the backward op runs
that graph. A compiled graph owns its buffers: it reuses an op's inputs and outputs, and may
recompute an input for the backward pass instead of saving it. So the kept graph must hold neither.
It notes which inputs it needs, and gets them again from the backward op. If it cannot, as when a
kernel stores a tensor on `ctx`, the backward op runs the forward pass again.
"""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ovd.torch import _ops
from ovd.torch._guard.calls.layout import span
from ovd.torch._guard.compiler.compiled_plan import Plan, dim_order
from ovd.torch._guard.records import INCOMING_GRADIENTS, Function

_SCALARS = "SymInt[] ints, float[] floats"
# A CUDA graph would keep one kernel for good. Inductor captures what lies around such an op.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)
_ALIGNMENT = 16  # Inductor asserts this of an op's results

plans: weakref.WeakValueDictionary[str, Plan] = weakref.WeakValueDictionary()


def _owners(storage: torch.UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


def _owned(tensor: Tensor, dtype: torch.dtype, order: tuple[int, ...]) -> Tensor:
    """The tensor if it has this layout and its memory has no other user, or else a copy."""
    # One owner is the tensor, and one is the storage's Python object.
    if (
        _owners(tensor.untyped_storage()) <= 2
        and tensor.dtype == dtype
        and tensor.storage_offset() == tensor.data_ptr() % _ALIGNMENT == 0
        and tensor.permute(order).is_contiguous()
    ):
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=dtype, device=tensor.device).copy_(
        tensor
    )


@dataclass(frozen=True)
class _View:
    """A saved tensor that lies within one of the op's inputs."""

    index: int
    sizes: torch.Size
    strides: tuple[int, ...]
    offset: int


class _Inputs:
    """The hooks that keep the op's inputs out of an autograd graph."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors

    def pack(self, saved: Tensor) -> Tensor | _View:
        if type(saved) is not Tensor or saved.layout != torch.strided or saved.is_conj():
            return saved.detach()
        start, views = saved.data_ptr(), []
        length = span(saved.shape, saved.stride())
        for index, each in enumerate(self.tensors):
            offset = (start - each.data_ptr()) // each.itemsize
            if (
                each.dtype == saved.dtype
                and 0 <= offset <= span(each.shape, each.stride()) - length
            ):
                views.append(_View(index, saved.shape, saved.stride(), offset))
                if (offset, saved.shape, saved.stride()) == (0, each.shape, each.stride()):
                    return views[-1]
        # Inputs that interleave may be recomputed apart, so it must be clear whose elements it has.
        return views[0] if len(views) == 1 else saved.detach()

    def unpack(self, packed: Tensor | _View) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        base = self.tensors[packed.index].data
        return base.as_strided(packed.sizes, packed.strides, base.storage_offset() + packed.offset)


class _Pass:
    """One forward pass of the eager guard, and its autograd graph."""

    def __init__(self, plan: Plan, tensors: Sequence[Tensor]) -> None:
        self.plan = plan
        self._inputs = _Inputs(tensors[: plan.argument_count])
        self._strides = [each.stride() for each in tensors]
        self._edges: tuple[list[GradientEdge], list[GradientEdge | None]] | None = None

    def _run(self, *scalars: list[Any]) -> list[Tensor]:
        plan, inputs = self.plan, self._inputs
        spoilt = plan.overwritten.union(plan.written)
        with plan.modes():
            given = plan.attach(
                [t.data.clone() if i in spoilt else t for i, t in enumerate(inputs.tensors)]
            )
            if not plan.is_training:
                return [
                    each.data for each in plan.select(plan.call(plan.run, given, *scalars), given)
                ]
            held = (holder[key] for holder, key in plan.parameters)
            needed = itertools.compress((*given, *held), plan.needs_grad)
            starts = [get_gradient_edge(each) for each in needed]
            with torch.autograd.graph.saved_tensors_hooks(inputs.pack, inputs.unpack):
                outputs = plan.select(plan.call(plan.run, given, *scalars), given)
            self._edges = (
                starts,
                [get_gradient_edge(t) if t.requires_grad else None for t in outputs],
            )
            return [each.data for each in outputs]

    def forward(self, *scalars: list[Any]) -> list[Tensor]:
        storages = [each.untyped_storage() for each in self._inputs.tensors]
        owners = list(map(_owners, storages))
        outputs = self._run(*scalars)
        for index, output in enumerate(self.plan.outputs):
            outputs[index] = _owned(outputs[index], output.dtype, output.order)
        if owners != list(map(_owners, storages)):
            self._edges = None
        self._inputs.tensors = ()
        return outputs

    def backward(
        self, tensors: Sequence[Tensor], incoming: Sequence[Tensor], *scalars: list[Any]
    ) -> list[Tensor | None]:
        plan = self.plan
        self._inputs.tensors = tensors[: plan.argument_count]
        if self._edges is None or self._strides != [each.stride() for each in tensors]:
            self._run(*scalars)
        assert self._edges
        (starts, ends), self._edges = self._edges, None
        ends = list(itertools.compress(ends, (each.is_differentiable for each in plan.outputs)))
        given = [each for each, end in zip(incoming, ends, strict=True) if end]
        if INCOMING_GRADIENTS in plan.pair.options.overwrites:
            given = [each.clone() for each in given]
        try:
            with plan.modes(autocast=False):
                found: Sequence[Tensor | None] = (
                    torch.autograd.grad(list(filter(None, ends)), starts, given, allow_unused=True)
                    if given
                    else [None] * len(starts)
                )
            return [None if each is None else each.data for each in found]
        finally:
            self._inputs.tensors = ()


_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _forward(key: str, tensors: list[Tensor], *scalars: list[Any]) -> list[Tensor]:
    run = _Pass(plans[key], tensors)
    outputs = run.forward(*scalars)
    if not run.plan.is_training:
        return outputs
    # The compiled graph saves this tensor for the backward op, and the pass lives as long.
    number = next(_numbers)
    token = torch.full((1,), number, dtype=torch.int64, device="cpu")
    token.untyped_storage().forward_pass = _passes[number] = run  # type: ignore[attr-defined]
    return [*outputs, token]


def _fake_forward(key: str, tensors: list[Tensor], *scalars: list[Any]) -> list[Tensor]:
    plan = plans[key]
    token = [torch.empty(1, dtype=torch.int64, device="cpu")] if plan.is_training else []
    return plan.fake_outputs(tensors, *scalars) + token


def _backward(
    key: str, tensors: list[Tensor], incoming: list[Tensor], token: Tensor, *scalars: list[Any]
) -> list[Tensor]:
    run = _passes.get(int(token)) or _Pass(plans[key], tensors)
    found = run.backward(tensors, incoming, *scalars)
    gradients = []
    for like in itertools.compress(tensors, run.plan.needs_grad):
        gradient = found.pop(0)
        gradient = like.new_zeros(like.shape) if gradient is None else gradient
        gradients.append(_owned(gradient, like.dtype, dim_order(like)))
    return gradients


def _fake_backward(key: str, tensors: list[Tensor], *_: object) -> list[Tensor]:
    return [
        torch.empty_permuted(like.shape, dim_order(like), dtype=like.dtype, device=like.device)
        for like in itertools.compress(tensors, plans[key].needs_grad)
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.key, tensors, *ctx.scalars = inputs
    ctx.plan = plans[ctx.key]
    ctx.save_for_backward(*tensors, output[-1])


def _differentiate(ctx: Any, incoming: list[Tensor]) -> tuple[Any, ...]:
    *tensors, token = ctx.saved_tensors
    wanted = [
        each
        for each, output in zip(incoming, ctx.plan.outputs, strict=False)
        if output.is_differentiable
    ]
    found = iter(torch.ops.ovd.guard_backward(ctx.key, tensors, wanted, token, *ctx.scalars))
    gradients = [next(found) if needs else None for needs in ctx.plan.needs_grad]
    # PyTorch takes an empty list of numbers for a list of tensors.
    return None, gradients, *(None if each else [] for each in ctx.scalars)


def _merge(plan: Plan, others: list[Tensor], written: list[Tensor]) -> list[Tensor]:
    tensors = list(others)
    for index, tensor in zip(plan.written, written, strict=True):
        tensors.insert(index, tensor)
    return tensors


def _as_results(outputs: list[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _in_place(key: str, others: list[Tensor], written: list[Tensor], *scalars: list[Any]) -> Any:
    plan = plans[key]
    copied = plan.overwritten.difference(plan.written)
    tensors = _merge(plan, others, written)[: plan.argument_count]
    given = [each.clone() if index in copied else each for index, each in enumerate(tensors)]
    with plan.modes():
        found = [each.data for each in plan.select(plan.call(plan.run, given, *scalars), given)]
    outputs = zip(found, plan.outputs[: -len(written)], strict=False)
    return _as_results([_owned(each, output.dtype, output.order) for each, output in outputs])


def _fake_in_place(
    key: str, others: list[Tensor], written: list[Tensor], *scalars: list[Any]
) -> Any:
    outputs = plans[key].fake_outputs(_merge(plans[key], others, written), *scalars)
    return _as_results(outputs[: -len(written)])


def _probe(key: str, tensors: list[Tensor], *scalars: list[Any]) -> Tensor:
    """Only its fake kernel does anything, and only the first time. No compiler keeps it."""
    return torch.empty(0, device="cpu")


def _fake_probe(key: str, tensors: list[Tensor], *scalars: list[Any]) -> Tensor:
    if plan := plans.pop(key, None):
        plan.probe(tensors, *scalars)
    return _probe(key, tensors)


def _define(name: str, parameters: str, results: str, kernel: Function, fake: Function) -> None:
    _ops.library.define(f"{name}(str key, {parameters}, {_SCALARS}) -> {results}", tags=_TAGS)
    _ops.library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ovd::{name}", fake, lib=_ops.library)


def op_name(plan: Plan) -> str:
    """
    Without gradients, an argument that the reference changes, such as a cache, is not copied. The
    compiler allows an op that does so no list of results, so there is one op for each number.
    """
    if plan.is_training or not plan.written:
        return "guard"
    count = len(plan.outputs) - len(plan.written)
    name = f"guard_in_place_{count}"
    if not hasattr(torch.ops.ovd, name):
        results = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
        _define(name, "Tensor[] tensors, Tensor(a!)[] written", results, _in_place, _fake_in_place)
    return name


_define("guard_probe", "Tensor[] tensors", "Tensor", _probe, _fake_probe)
_define("guard", "Tensor[] tensors", "Tensor[]", _forward, _fake_forward)
_define(
    "guard_backward",
    "Tensor[] tensors, Tensor[] incoming, Tensor token",
    "Tensor[]",
    _backward,
    _fake_backward,
)
torch.library.register_autograd("ovd::guard", _differentiate, setup_context=_save, lib=_ops.library)
