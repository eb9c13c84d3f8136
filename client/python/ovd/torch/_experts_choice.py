"""Makes "ovd" one of transformers' experts implementations, and moves models to it and back."""

import enum
import importlib
import inspect
from typing import Any

from torch import nn

from ovd.torch import _native

MOE_MODULE = "transformers.integrations.moe"
_NAME, _DEFAULT = "ovd", "grouped_mm"
# What transformers gives each class whose implementation can be chosen.
_MARKS = ("config", "has_gate", "has_bias", "is_transposed")

Modules = list[tuple[str, nn.Module]]


class _Patched(enum.StrEnum):
    """The name as patch() writes it, which tells it from the user's own choice of "ovd"."""

    NAME = _NAME

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Pickles as the default, so that what is saved runs without ovd."""
        return str, (_DEFAULT,)

    def __deepcopy__(self, memo: object) -> "_Patched":
        return self


def register_experts() -> None:
    """
    Lets transformers take experts_implementation="ovd". It imports transformers. If ovd's shim
    cannot be loaded, the name stands for "grouped_mm".
    """
    from ovd.torch._experts import experts_forward

    known = importlib.import_module(MOE_MODULE).ALL_EXPERTS_FUNCTIONS
    known.register(_NAME, experts_forward if _native.load() else known[_DEFAULT])


def _experts(modules: Modules) -> Modules:
    return [(name, each) for name, each in modules if all(mark in vars(each) for mark in _MARKS)]


def _configs(modules: Modules) -> list[Any]:
    """Those of the enclosing models too, or generate() would hand their choice down."""
    return [vars(module)["config"] for _, module in modules if "config" in vars(module)]


def _choice(config: Any) -> str | None:
    return getattr(config, "_experts_implementation", None)


def _lacks_ovd(module: nn.Module) -> bool:
    """Whether its class looks the name up in a table of its own."""
    table = importlib.import_module(MOE_MODULE).ExpertsInterface
    held = inspect.getclosurevars(type(module).forward).nonlocals.values()
    return any(isinstance(each, table) and _NAME not in each for each in held)


def _obstacle(experts: Modules, configs: list[Any]) -> str | None:
    """Modules share their config, so none can change unless all can."""
    if not _native.load():
        return "ovd's shim could not be loaded"
    register_experts()
    if any(getattr(config, "quantization_config", None) for config in configs):
        return "the model is quantised"
    if any(_lacks_ovd(module) for _, module in experts):
        return "the model has experts implementations of its own"
    return None


def switch(modules: Modules) -> tuple[list[str], dict[str, str]]:
    """The names of the experts modules that now use ovd, and why each other does not."""
    experts, configs = _experts(modules), _configs(modules)
    if not experts:
        return [], {}
    obstacle = _obstacle(experts, configs)
    if not obstacle and any(_choice(module.config) == _DEFAULT for _, module in experts):
        for config in configs:
            if _choice(config) == _DEFAULT:
                # The public setter would also overwrite the choices of the configs within it.
                config._experts_implementation_internal = _Patched.NAME

    switched, left = [], {}
    for name, module in experts:
        choice = _choice(module.config)
        if choice == _NAME:
            switched.append(name)
        else:
            left[name] = obstacle or f"the experts implementation is {choice!r}"
    return switched, left


def switch_back(modules: Modules) -> list[str]:
    """Undoes switch(), and returns the names of the experts modules that change."""
    names = [name for name, each in _experts(modules) if _choice(each.config) is _Patched.NAME]
    for config in _configs(modules):
        if _choice(config) is _Patched.NAME:
            config._experts_implementation_internal = _DEFAULT
    return names
