"""
Small copies of experts modules, on the CPU. A copy has the module's classes and settings, and
random values in every tensor, so the module itself may be on a GPU, sharded or not loaded yet.
"""

import enum
import weakref
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ovd.torch._experts.confinement import RefusedError
from ovd.torch._norm_class import PatchedNorm

_PLAIN = (bool, int, float, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)
_MISSING = object()
_CONTAINERS = (tuple, list, set, frozenset)
# nn.Module's hooks and tables, accelerate's wrapper, and the mark of initialised weights.
_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl", "parametrizations"}
_BOOKKEEPING |= {"__dict__", "__class__", "_hf_hook", "_old_forward", "_is_hf_initialized"}
_INNER = 8


def stock_class(module: nn.Module) -> type[nn.Module]:
    if isinstance(module, PatchedNorm):
        return module.stock_class
    kind: type[nn.Module] = parametrize.type_before_parametrizations(module)
    return kind


def members(module: nn.Module) -> dict[str, Any]:
    """A module's settings, tensors and submodules, by name."""
    found: dict[str, Any] = vars(module) | module._parameters | module._buffers | module._modules
    if parametrize.is_parametrized(module):
        found |= {name: each.original for name, each in found["parametrizations"].items()}
    # The wrappers of accelerate and of expert parallelism are outside the code that ovd replaces.
    if "_hf_hook" in found or "is_transposed" in found:
        found.pop("forward", None)
    return {name: value for name, value in found.items() if name not in _BOOKKEEPING}


def describe(value: Any) -> object:
    """
    A hashable key that is equal for values whose stand-ins would be alike. It keeps no tensor or
    module alive.
    """
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, Tensor):
        return Tensor, _shape(value), value.is_floating_point()
    if isinstance(value, nn.Module):
        return weakref.ref(stock_class(value)), describe(members(value))
    if isinstance(value, dict):
        return frozenset((name, describe(each)) for name, each in value.items() if name != "config")
    if isinstance(value, _CONTAINERS):
        return tuple(map(describe, value))
    if isinstance(value, MethodType):
        return describe(value.__func__)
    try:
        hash(value)
        return weakref.ref(value)
    except TypeError:
        return type(value), id(value)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    """The full shape, even of a parameter that DeepSpeed has sharded and so emptied."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


class Reads(NamedTuple):
    """
    The settings that the probed code read from a module and its config, each as describe() gives
    it.
    """

    module: dict[str, object]
    config: dict[str, object]


def read_again(module: nn.Module, reads: Reads) -> Reads:
    """The same settings, as that module has them now."""
    settings = vars(module)
    return Reads(
        {name: describe(settings.get(name, _MISSING)) for name in reads.module},
        read_config_again(module, reads),
    )


def read_config_again(module: nn.Module, reads: Reads) -> dict[str, object]:
    return {name: describe(getattr(module.config, name, _MISSING)) for name in reads.config}


class _Config:
    """Stands for a module's config, chooses the module's own code, and notes what is read."""

    _experts_implementation = "eager"

    def __init__(self, config: object, builder: "StandIns") -> None:
        self._config, self._builder = config, builder

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._config, name, _MISSING)
        self._builder.reads.config[name] = describe(value)
        if value is _MISSING:
            raise AttributeError(name)
        return self._builder.copy(name, value, torch.float32, {})


class StandIns:
    """
    Builds copies of one module, with all its experts but narrow ones. With `resize_settings`, an
    integer that equals one of the module's widths shrinks with it. What code reads from the copies
    is added to `reads`.
    """

    def __init__(self, module: Any, reads: Reads, resize_settings: bool) -> None:
        self._module, self.reads, self._resize_settings = module, reads, resize_settings
        for name in ("has_gate", "is_transposed", "num_experts"):
            self._note(name)
        self._generator = torch.Generator("cpu").manual_seed(0)

        tensors, first = members(module), "gate_up_proj" if module.has_gate else "up_proj"
        up, down = _shape(tensors[first]), _shape(tensors["down_proj"])
        if len(up) != 3 or len(down) != 3:
            # The weights are flattened into shards, and any widths will do.
            up = (module.num_experts, _INNER * (1 + module.has_gate), 3 * _INNER)
            down = (module.num_experts, 3 * _INNER, _INNER)
        elif module.is_transposed:
            up, down = (up[0], up[2], up[1]), (down[0], down[2], down[1])
        count, width, inner = down
        if up[0] != count or up[2] != width or up[1] % inner:
            raise RefusedError("its two projections do not match in shape")

        # A distributed tensor's shape counts the experts of other ranks too.
        is_local = type(tensors[first]) in (nn.Parameter, Tensor)
        self.experts: int = count if is_local else getattr(module, "num_experts", count)
        # Widths that are equal stay equal, and the down projection stays narrow or wide.
        ratio = width / inner if width in (inner, 2 * inner) else 3 if width > 2 * inner else 1.5
        self.width, up_width = int(ratio * _INNER), up[1] // inner * _INNER
        self._count, self._sizes = count, {up[1]: up_width, inner: _INNER, width: self.width}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for name, n, k in [(first, up_width, self.width), ("down_proj", self.width, _INNER)]:
            self._shapes[name] = (self.experts, *((k, n) if module.is_transposed else (n, k)))
            self._shapes[f"{name}_bias"] = (self.experts, n)

    def sample(self, *shape: int) -> Tensor:
        """Random values from a private generator, exempt from the probe's ban on random ops."""
        with torch._C._DisableTorchDispatch():
            return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def build(self, dtype: torch.dtype) -> Any:
        def note_and_get(clone: object, name: str) -> Any:
            self._note(name)
            return object.__getattribute__(clone, name)

        clone = self.copy("", self._module, dtype, {})
        kind = type(clone)
        clone.__class__ = type(kind.__name__, (kind,), {"__getattribute__": note_and_get})
        return clone

    def _note(self, name: str) -> None:
        if name not in self.reads.module and name not in _BOOKKEEPING and name != "config":
            self.reads.module[name] = describe(vars(self._module).get(name, _MISSING))

    def copy(self, name: str, value: Any, dtype: torch.dtype, made: dict[int, Any]) -> Any:
        if id(value) in made:
            return made[id(value)]
        if value is self._module.config:
            return _Config(value, self)
        if isinstance(value, Tensor):
            return self._tensor(name, value, dtype)
        if isinstance(value, nn.Module):
            return self._submodule(value, dtype, made)
        if type(value) is int and self._resize_settings and name != "num_experts":
            return self._sizes.get(value, value)
        if type(value) in _CONTAINERS:
            return type(value)(self.copy(name, each, dtype, made) for each in value)
        if type(value) is dict:
            return {key: self.copy(name, each, dtype, made) for key, each in value.items()}
        if isinstance(value, MethodType) and id(value.__self__) in made:
            return MethodType(value.__func__, made[id(value.__self__)])
        return value

    def _tensor(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if not tensor.is_floating_point():
            raise RefusedError(f"it holds {name}, a tensor of {tensor.dtype}")
        shape = self._shapes.get(name) or tuple(
            self.experts if (i, size) == (0, self._count) else self._sizes.get(size, size)
            for i, size in enumerate(_shape(tensor))
        )
        values = (self.sample(*shape) * (0.25 if name in self._shapes else 1)).to(dtype)
        learns = name in self._shapes or isinstance(tensor, nn.Parameter) or tensor.requires_grad
        return nn.Parameter(values) if learns else values

    def _submodule(self, module: nn.Module, dtype: torch.dtype, made: dict[int, Any]) -> nn.Module:
        clone = made[id(module)] = object.__new__(stock_class(module))
        nn.Module.__init__(clone)
        # Not by setattr, which loaders patch to put new parameters on the meta device.
        for name, value in members(module).items():
            value = self.copy(name, value, dtype, made)
            if isinstance(value, nn.Parameter):
                clone._parameters[name] = value
            elif isinstance(value, nn.Module):
                clone._modules[name] = value
            else:
                vars(clone)[name] = value
        return clone
