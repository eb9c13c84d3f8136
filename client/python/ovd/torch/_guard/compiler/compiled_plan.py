"""One call of a guard in a compiled graph: how to make it, and what the reference says it gives."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import _disable_current_modes

from ovd.torch._guard.calls.arguments import leaves, positional_name
from ovd.torch._guard.calls.layout import span
from ovd.torch._guard.records import Function, Pair

# A value with holes: ("constant", value), ("sequence", type, items), ("dict", keys, items), or
# (kind, index) for an item of Values.
Template = tuple[Any, ...]
Values = dict[str, list[Any]]
# A dict or a list, and a key of it.
Place = tuple[Any, Any]

# A result's template names its types, since Dynamo can call only a class that it has looked up.
_result_types = SimpleNamespace()

_AUTOGRAD_KEYS = (
    DispatchKey.AutogradFunctionality,
    DispatchKey.AutogradOther,
    DispatchKey.ADInplaceOrView,
)


def fill(template: Template, values: Values) -> Any:
    kind = template[0]
    if kind == "constant":
        return template[1]
    if kind not in ("sequence", "dict"):
        return values[kind][template[1]]
    items = [fill(each, values) for each in template[2]]
    if kind == "dict":
        return {key: items[index] for index, key in enumerate(template[1])}
    cls = getattr(_result_types, template[1]) if isinstance(template[1], str) else template[1]
    return cls(*items) if hasattr(cls, "_make") else cls(items)


def _tensor_indices(template: Template) -> Iterator[int]:
    if template[0] == "tensor":
        yield template[1]
    elif template[0] in ("sequence", "dict"):
        for each in template[2]:
            yield from _tensor_indices(each)


def dim_order(tensor: Tensor) -> tuple[int, ...]:
    """Outermost first. Unlike Tensor.dim_order, this does not specialise symbolic sizes."""
    strides = [
        each.node.hint if isinstance(each, torch.SymInt) else each for each in tensor.stride()
    ]
    return tuple(sorted(range(tensor.dim()), key=lambda dim: -(strides[dim] or 1 << 63)))


@contextlib.contextmanager
def _without_effects(reference: Function) -> Iterator[None]:
    """
    Keeps a run on blank tensors from changing what the reference holds. Raises if it would change
    a tensor, since a compiler may drop, repeat or move an op whose effects it cannot see.
    """
    from ovd.torch._guard.checks import held_state, held_tensors

    snapshot = held_state.snapshots(reference)
    with _disable_current_modes():
        before = snapshot()
        old, tensors = before.variables, before.tensors()
        arrays = {old[path].name for path in tensors if not isinstance(old[path].value, Tensor)}
        before.copy_tensors(arrays)
    try:
        with held_tensors.read_only(tensors.values()):
            yield
    finally:
        with _disable_current_modes():
            new = snapshot().variables
            changed = [
                each
                for ours, theirs in ((old, new), (new, old))
                for path, each in ours.items()
                if path not in theirs or each.value is not theirs[path].value
            ]
            before.restore(arrays | {each.name for each in changed})
    if any(isinstance(each.value, Tensor) for each in changed):
        raise held_tensors.WriteRefused


class _Attach(torch.autograd.Function):
    """Gives a tensor a place in a new graph. A leaf would be kept alive, and allow no writes."""

    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, hidden: list[Tensor]) -> Tensor:
        return hidden[0].data

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, None]:
        return None, None


@dataclass(frozen=True)
class Output:
    """A tensor that the op returns: a leaf of the result, or the new value of an argument."""

    leaf: int | None
    dtype: torch.dtype
    order: tuple[int, ...]
    is_differentiable: bool


class Plan:
    """The op's tensors are those of the arguments, and then those at `parameters`."""

    def __init__(
        self,
        run: Function,
        pair: Pair,
        template: Template,
        needs_grad: tuple[bool, ...],
        parameters: Sequence[Place],
    ) -> None:
        self.run, self.pair, self.template = run, pair, template
        self.needs_grad, self.parameters = needs_grad, parameters
        self.argument_count = len(needs_grad) - len(parameters)
        self.is_training = any(needs_grad)
        # A compiled graph runs with autocast off, and in training with gradients off too.
        self._autocast = {
            device: torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            for device in ("cpu", "cuda")
        }
        self.overwritten = self._overwritten()
        # What probe() finds. The result stays None if no op can stand for the call.
        self.result: Template | None = None
        self.outputs: list[Output] = []
        self.written: tuple[int, ...] = ()
        self._fixed_sizes: list[tuple[tuple[int, ...], torch.device]] | None = None

    def _overwritten(self) -> set[int]:
        options = self.pair.options
        (_, _, args), (_, names, kwargs) = self.template[2]
        named = [(positional_name(i, options.parameters), each) for i, each in enumerate(args)]
        declared = {
            positional_name(each, options.parameters) if isinstance(each, int) else each
            for each in options.overwrites
        }
        return {
            index
            for name, template in (*named, *zip(names, kwargs, strict=True))
            if name in declared
            for index in _tensor_indices(template)
        }

    def digest(self, identity: str) -> str:
        """Of all that a graph on disk depends on."""
        found = (self.result, self.outputs, self.written, self._fixed_sizes)
        held = (identity, self.template, self.needs_grad, self._autocast, found)
        return hashlib.sha256(repr(held).encode(errors="replace")).hexdigest()[:24]

    @contextlib.contextmanager
    def modes(self, autocast: bool = True) -> Iterator[None]:
        """Restores what the call would have had outside an op."""
        with contextlib.ExitStack() as stack:
            for key in () if torch.is_inference_mode_enabled() else _AUTOGRAD_KEYS:
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
            for device, dtype in self._autocast.items() if autocast else ():
                if dtype or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled=bool(dtype)))
            stack.enter_context(torch.set_grad_enabled(self.is_training))
            yield

    def attach(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The arguments' tensors, as the start of a graph of their own."""
        if not self.is_training:
            return list(tensors)
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        return [
            _Attach.apply(anchor, [each]) if needs else each.data  # type: ignore[no-untyped-call]
            for each, needs in zip(tensors, self.needs_grad, strict=False)
        ]

    def call(self, function: Function, tensors: list[Tensor], *scalars: list[Any]) -> Any:
        values = dict(zip(("tensor", "int", "float"), (tensors, *scalars), strict=True))
        args, kwargs = fill(self.template, values)
        return function(*args, **kwargs)

    def select(self, result: object, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The op's outputs, from a call's result and its arguments."""
        found = leaves((result,), {})
        outputs = [found[each.leaf] for each in self.outputs if each.leaf is not None]
        return outputs + [tensors[index] for index in self.written]

    def _run_reference(
        self, tensors: Sequence[Tensor], *scalars: list[Any]
    ) -> tuple[Any, list[Tensor], tuple[int, ...]]:
        """On blank tensors like these. Gives the result, the arguments and those that changed."""
        with torch.inference_mode(False), self.modes():
            given = self.attach(
                [
                    torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
                    for t in tensors[: self.argument_count]
                ]
            )
            if self._fixed_sizes is not None:
                for each in given:
                    each.data.as_strided((span(each.shape, each.stride()),), (1,)).zero_()
            before = [each._version for each in given]
            with _without_effects(self.pair.reference):
                result = self.call(self.pair.reference, given, *scalars)
        return result, given, tuple(i for i, t in enumerate(given) if t._version != before[i])

    def _run_fake(self, tensors: Sequence[Any], *scalars: list[Any]) -> Any:
        mode = tensors[0].fake_mode
        allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
        try:
            # Sizes that depend on the data may come and go inside the reference.
            sizes = mode.shape_env
            with sizes.ignore_fresh_unbacked_symbols() if sizes else contextlib.nullcontext():
                return self._run_reference(tensors, *scalars)
        finally:
            mode.allow_non_fake_inputs = allowed

    def _run_on_zeros(self, tensors: Sequence[Tensor], *scalars: list[Any]) -> Any:
        """For a reference that reads its data. The graph then serves only these sizes."""
        from torch._subclasses.fake_tensor import unset_fake_temporarily

        self._fixed_sizes = []
        stand_ins: list[Any] = [
            _Blank(tuple(map(int, t.shape)), tuple(map(int, t.stride())), t.dtype, t.device)
            for t in tensors
        ]
        fixed = list(map(int, scalars[0])), list(map(float, scalars[1]))
        with unset_fake_temporarily():
            return self._run_reference(stand_ins, *fixed)

    def _describe(self, value: Any, given: list[Tensor], count: Iterator[int]) -> Template:
        if isinstance(value, dict):
            items = tuple(self._describe(each, given, count) for each in value.values())
            return ("dict", tuple(value), items)
        if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
            items = tuple(self._describe(each, given, count) for each in value)
            name = f"{type(value).__module__}.{type(value).__qualname__}".replace(".", "_")
            setattr(_result_types, name, type(value))
            return ("sequence", name, items)
        leaf = next(count)
        if isinstance(value, Tensor):
            for index, each in enumerate(given):
                if each is value:
                    return ("tensor", index)
            self._add_output(leaf, value)
            return ("output", len(self.outputs) - 1)
        depends_on_data = self._fixed_sizes is not None and value is not None
        if depends_on_data or not isinstance(value, int | float | str | None):
            raise TypeError("an op returns only tensors")
        return ("constant", value)

    def _add_output(self, leaf: int | None, tensor: Tensor) -> None:
        if any(isinstance(size, torch.SymInt) and size.node.hint is None for size in tensor.shape):
            raise TypeError("a size depends on the data")
        self.outputs.append(Output(leaf, tensor.dtype, dim_order(tensor), tensor.requires_grad))
        if self._fixed_sizes is not None:
            self._fixed_sizes.append((tuple(tensor.shape), tensor.device))

    def probe(self, tensors: Sequence[Tensor], *scalars: list[Any]) -> None:
        """Learns from the reference, given fake tensors. If it fails, Dynamo will show how."""
        with contextlib.suppress(Exception):
            try:
                result, given, self.written = self._run_fake(tensors, *scalars)
            except Exception:
                result, given, self.written = self._run_on_zeros(tensors, *scalars)
            described = self._describe(result, given, iter(range(1 << 30)))
            for index in self.written:
                self._add_output(None, given[index])
            self.result = described

    def fake_outputs(self, tensors: Sequence[Tensor], *scalars: list[Any]) -> list[Tensor]:
        sizes = self._fixed_sizes
        if sizes is None:
            result, given, _ = self._run_fake(tensors, *scalars)
            sizes = [(each.shape, each.device) for each in self.select(result, given)]
        return [
            torch.empty_permuted(size, output.order, dtype=output.dtype, device=device)
            for output, (size, device) in zip(self.outputs, sizes, strict=True)
        ]


@dataclass(frozen=True)
class _Blank:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def stride(self) -> tuple[int, ...]:
        return self.strides
