"""
What Dynamo traces in place of a guard: a call of an op that the compiler cannot see into.

The op runs the eager guard, so each call of the compiled graph decides anew between the kernel and
the reference. The reference tells the compiler what the results look like.
"""

import collections
import enum
import itertools
import weakref
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import torch

from ovd.torch import _ops
from ovd.torch._guard.compiler import compiled_ops
from ovd.torch._guard.compiler.compiled_plan import Place, Plan, Template, Values, fill
from ovd.torch._guard.records import Args, Function, Kwargs, Pair

_CONSTANTS = (type(None), bool, complex, str, bytes, torch.dtype, torch.device, enum.Enum)


class _Guard:
    def __init__(self, run: Function, pair: Pair, fallback: Function) -> None:
        self.run, self.pair, self.fallback = run, pair, fallback
        # Every run of a job gives the same handles, so that compiled graphs are found on disk.
        self.handle = f"{pair.name}#{next(_ordinals[pair.name])}"
        self.plans: dict[str, Plan] = {}
        self.identity = ""
        # Where the kernel or the reference holds tensors that need gradients. Plans share the list.
        self.parameters: list[Place] = []
        # The submodules of the modules that they hold, each after its place.
        self.submodules: list[tuple[Any, str, object]] = []
        _guards[self.handle] = self


_guards: weakref.WeakValueDictionary[str, _Guard] = weakref.WeakValueDictionary()
_ordinals: collections.defaultdict[str, Any] = collections.defaultdict(itertools.count)
_made_while_tracing = SimpleNamespace()


def _runs_while_tracing(function: Function) -> Function:
    """As torch.compiler.assume_constant_result, which takes seconds to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_runs_while_tracing
def _examine(handle: str) -> bool:
    """False if a lazy module has yet to make its parameters."""
    from ovd.torch._guard.functions import dependencies, identity

    guard = _guards[handle]
    guard.identity = identity.identity(guard.pair)
    needs = dependencies.Dependencies((guard.pair.kernel, guard.pair.reference))
    places = {
        id(parameter): (module._parameters, name)
        for module in needs.modules
        for name, parameter in module._parameters.items()
    }
    held = (*needs.tensors, *needs.run_state)
    tensors = {id(each): each for each in held if isinstance(each, torch.Tensor)}
    guard.parameters[:] = [
        places.get(id(each), ([each], 0))
        for each in tensors.values()
        if each.requires_grad or isinstance(each, torch.nn.Parameter)
    ]
    guard.submodules[:] = [
        (module._modules, *item) for module in needs.modules for item in module._modules.items()
    ]
    return not any(map(torch.nn.parameter.is_lazy, tensors.values()))


@_runs_while_tracing
def _begin_plan(handle: str, template: Template, needs_grad: tuple[bool, ...]) -> str:
    guard = _guards[handle]
    plan = Plan(guard.run, guard.pair, template, needs_grad, guard.parameters)
    guard.plans[handle] = compiled_ops.plans[handle] = plan
    return handle


@_runs_while_tracing
def _finish_plan(handle: str) -> tuple[Any, ...] | None:
    """The op and its key, and what the probe has found. None if no op can stand for the call."""
    guard = _guards[handle]
    plan = guard.plans[handle]
    if plan.result is None:
        return None
    key = f"{handle}:{plan.digest(guard.identity)}"
    compiled_ops.plans[key] = guard.plans.setdefault(key, plan)
    differentiable = tuple(each.is_differentiable for each in plan.outputs)
    return compiled_ops.op_name(plan), key, plan.result, plan.written, differentiable


def _split(value: Any, values: Values, unsupported: list[bool]) -> Template:
    """Moves what may change from call to call into `values`. The rest is constant."""
    if isinstance(value, _CONSTANTS):
        return ("constant", value)
    if isinstance(value, dict):
        items = [_split(each, values, unsupported) for each in value.values()]
        return ("dict", tuple(value.keys()), tuple(items))
    if isinstance(value, tuple | list):
        items = [_split(each, values, unsupported) for each in value]
        return ("sequence", type(value), tuple(items))
    if isinstance(value, torch.Tensor):
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            unsupported.append(True)
        kind = "tensor"
    elif isinstance(value, int | torch.SymInt):
        kind = "int"
    elif isinstance(value, float | torch.SymFloat):
        kind = "float"
    else:
        unsupported.append(True)
        return ("constant", None)
    values[kind].append(value)
    return (kind, len(values[kind]) - 1)


def _trace(guard: _Guard, args: Args, kwargs: Kwargs) -> Any:
    values: Values = {"tensor": [], "int": [], "float": []}
    unsupported: list[bool] = []
    template = _split((args, kwargs), values, unsupported)
    if _ops.is_observed() or torch._C._are_functorch_transforms_active():
        return guard.pair.reference(*args, **kwargs)
    if unsupported or not values["tensor"]:
        return guard.fallback(*args, **kwargs)

    if not _examine(guard.handle):
        return guard.fallback(*args, **kwargs)
    # Dynamo sees these reads. So the graph takes a replaced parameter, and a replaced module has it
    # compiled again.
    for holder, name, module in guard.submodules:
        if holder[name] is not module:
            return guard.fallback(*args, **kwargs)
    parameters = [holder[name] for holder, name in guard.parameters]
    tensors, scalars = values["tensor"] + parameters, (values["int"], values["float"])
    needs_grad = tuple([torch.is_grad_enabled() and each.requires_grad for each in tensors])
    key = _begin_plan(guard.handle, template, needs_grad)
    torch.ops.ovd.guard_probe(key, [each.detach() for each in tensors], *scalars)
    found = _finish_plan(guard.handle)
    if found is None:
        return guard.fallback(*args, **kwargs)

    name, key, result, written, differentiable = found
    op = getattr(torch.ops.ovd, name)
    if name == "guard":
        # The backward pass needs the values from before the call.
        given = [each.clone() if i in written else each for i, each in enumerate(tensors)]
        outputs = op(key, given, *scalars)
        for place, index in enumerate(written):
            tensors[index].copy_(outputs[len(differentiable) - len(written) + place])
    else:
        others = [each for index, each in enumerate(tensors) if index not in written]
        outputs = op(key, others, [tensors[index] for index in written], *scalars)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs or []
    values["output"] = [
        each if keeps else each.detach()
        for each, keeps in zip(outputs, differentiable, strict=False)
    ]
    return fill(result, values)


def wrap(run: Function, pair: Pair, fallback: Function | None = None) -> Function:
    """`run` is the eager guard. `fallback`, or else the reference, takes calls that no op can."""
    guard = _Guard(run, pair, fallback or pair.reference)

    def traced(*args: Any, **kwargs: Any) -> Any:
        return _trace(guard, args, kwargs)

    return traced


@_runs_while_tracing
def _make(make: Function, *functions: Function, **options: Any) -> str:
    given = (make, functions, options)
    for name, (earlier, _) in vars(_made_while_tracing).items():
        if earlier == given:
            return name
    for function in functions:
        # Dynamo makes a nested function anew, and gives it its qualified name.
        if isinstance(function, FunctionType) and "." in function.__name__:
            function.__name__ = function.__code__.co_name
    name = f"guard{len(vars(_made_while_tracing))}"
    setattr(_made_while_tracing, name, (given, make(*functions, **options)))
    return name


def _is_constant(function: Any) -> bool:
    """Whether Dynamo can hand a function over as it is. A closure may hold a graph's values."""
    if isinstance(function, FunctionType):
        return not function.__code__.co_freevars
    return isinstance(function, BuiltinFunctionType)


def make_while_tracing(
    guard: Function, kernel: Function, reference: Function, **options: Any
) -> Function:
    """For guard() inside a compiled function. Calls it for real, once, and keeps the result."""
    if not _is_constant(kernel) or not _is_constant(reference):
        return reference
    guarded: Function = getattr(_made_while_tracing, _make(guard, kernel, reference, **options))[1]
    return guarded
