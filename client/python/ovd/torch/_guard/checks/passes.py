"""One call of a kernel or a reference in a trial: its forward pass, and then its backward pass."""

import numbers
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ovd.torch._guard.calls import call_class
from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.records import Args, Function, Kwargs


class Key(NamedTuple):
    """Names something that a call computes."""

    kind: str  # RESULT, INPUT, GRADIENT or STATE
    text: str
    leaf: int | None = None  # for an argument or its gradient


RESULT, INPUT, GRADIENT, STATE = "result", "input", "gradient", "state"
Tensors = dict[Key, Tensor]


def input_key(call: Call, leaf: int) -> Key:
    return Key(INPUT, f"{call.names[leaf]} after the call", leaf)


def flatten(value: Any, name: str = "result") -> Iterator[tuple[Key, Any]]:
    """The leaves of a result. A dataclass counts as a dict."""
    if hasattr(type(value), "__dataclass_fields__") and not isinstance(value, Mapping):
        value = {field: getattr(value, field) for field in value.__dataclass_fields__}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from flatten(item, f"{name}[{key!r}]")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from flatten(item, f"{name}[{index}]")
    else:
        yield Key(RESULT, name), value


def number_as_tensor(number: numbers.Number) -> Tensor:
    if isinstance(number, numbers.Integral):
        return torch.tensor(int(number))
    if isinstance(number, numbers.Real):
        return torch.tensor(float(number), dtype=torch.float64)
    return torch.tensor(number, dtype=torch.complex128)


class _Tap(torch.autograd.Function):
    """
    Gives a tensor a history, at its own address, and collects its gradient. A job's inputs are
    seldom leaves of the graph, and autograd would not let a function change one that is.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor, key: Key, found: Tensors) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        ctx.key, ctx.found = key, found
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            ctx.found[ctx.key] = gradient
        return None, None, None, None


def _graph_leaves(outputs: Iterable[Tensor]) -> Iterator[Tensor]:
    nodes: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes.extend(parent for parent, _ in node.next_functions)
            if isinstance(node, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
                yield node.variable


class Passes:
    """
    Each pass returns the seconds that it took, up to the end of `synchronize`. `state` gives the
    held variables that count as results, and takes words to add to their names.
    """

    def __init__(
        self,
        function: Function,
        call: Call,
        args: Args,
        kwargs: Kwargs,
        state: Callable[[str], dict[Key, Any]] = lambda _: {},
        autocasts: bool = True,
    ) -> None:
        assert call.device
        self.state = state
        self.function, self._call, self._device_type = function, call, call.device.type
        self._autocasts = autocasts and call.modes.autocast is not None
        self._anchor = torch.zeros((), requires_grad=True)
        self._parameters: dict[int, Key] = {}
        self._histories: dict[int, object] = {}
        self.inputs: dict[int, Tensor] = {}
        self.results: dict[Key, Any] = {}
        self.gradients: Tensors = {}

        values = call_class.leaves(args, kwargs)
        tapped: dict[int, Tensor] = {}
        for leaf, value in enumerate(values):
            if isinstance(value, Tensor):
                if id(value) not in tapped:
                    tapped[id(value)] = self._tap(value, leaf)
                self.inputs[leaf] = tapped[id(value)]
        values = [self.inputs.get(leaf, value) for leaf, value in enumerate(values)]
        self.args, self.kwargs = call_class.rebuild(args, kwargs, values)

    def _tap(self, tensor: Tensor, leaf: int) -> Tensor:
        key = Key(GRADIENT, f"the gradient of {self._call.names[leaf]}", leaf)
        if isinstance(tensor, torch.nn.Parameter):
            self._parameters[id(tensor)] = key
        elif tensor.requires_grad:
            tensor = _Tap.apply(tensor.detach(), self._anchor, key, self.gradients)  # type: ignore[no-untyped-call]
            self._histories[leaf] = tensor.grad_fn
        return tensor

    def forward(self, synchronize: Callable[[], None] = lambda: None) -> float:
        with call_class.modes(self._call):
            torch.set_autocast_enabled(self._device_type, self._autocasts)
            synchronize()
            start = time.perf_counter()
            result = self.function(*self.args, **self.kwargs)
            synchronize()
            elapsed_s = time.perf_counter() - start
        self.results = dict(flatten(result)) | self.state("")
        return elapsed_s

    def differentiable(self) -> Tensors:
        """The results that require grad, and the other inputs whose history the call extended."""
        found = {
            key: value
            for key, value in self.results.items()
            if isinstance(value, Tensor) and value.requires_grad and self._call.modes.grad
        }
        for leaf, history in self._histories.items():
            tensor = self.inputs[leaf]
            if tensor.grad_fn is not history and all(tensor is not t for t in found.values()):
                found[input_key(self._call, leaf)] = tensor
        return found

    def backward(self, incoming: Tensors, synchronize: Callable[[], None] = lambda: None) -> float:
        """Fills `gradients`. An output that `incoming` lacks gets no gradient."""
        outputs = {key: output for key, output in self.differentiable().items() if key in incoming}
        leaves = [leaf for leaf in _graph_leaves(outputs.values()) if leaf is not self._anchor]
        for leaf in leaves:
            leaf.grad = None
        with call_class.modes(self._call):
            torch.set_autocast_enabled(self._device_type, False)
            synchronize()
            start = time.perf_counter()
            torch.autograd.backward(list(outputs.values()), [incoming[key] for key in outputs])
            synchronize()
            elapsed_s = time.perf_counter() - start
        for leaf in leaves:
            key = self._parameters.get(id(leaf)) or closure_key(leaf)
            if leaf.grad is not None:
                self.gradients[key] = leaf.grad
            leaf.grad = None
        return elapsed_s


def closure_key(tensor: Tensor) -> Key:
    """For a tensor that is no argument. Its identity stands in for a leaf index."""
    return Key(GRADIENT, f"the gradient of a closed-over {list(tensor.shape)} tensor", -id(tensor))


def is_closure(key: Key) -> bool:
    return key.leaf is not None and key.leaf < 0
