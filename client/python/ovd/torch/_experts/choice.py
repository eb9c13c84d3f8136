"""Makes "ovd" one of transformers' experts implementations, and moves models to it and back."""

import enum
import importlib
from typing import Any

from torch import nn

from ovd.torch import _native

MOE_MODULE = "transformers.integrations.moe"
_NAME = "ovd"
# What transformers gives each class whose implementation can be chosen.
_MARKS = ("config", "has_gate", "has_bias", "is_transposed")

Modules = list[tuple[str, nn.Module]]


class Patched(enum.StrEnum):
    """
    The name as patch() writes it, which tells it from the user's own choice of "ovd". A member is
    named after the implementation that it has replaced.
    """

    def previous(self) -> str:
        return self.name.lower()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Pickles as what it has replaced, so that what is saved runs without ovd."""
        return str, (self.previous(),)

    def __deepcopy__(self, memo: object) -> "Patched":
        return self


# In one enumeration, members of equal value would be the same member.
class _FromAuto(Patched):
    AUTO = _NAME


class _FromGroupedMM(Patched):
    GROUPED_MM = _NAME


_REPLACEMENTS = {each.previous(): each for each in (_FromAuto.AUTO, _FromGroupedMM.GROUPED_MM)}


def _table() -> Any:
    return importlib.import_module(MOE_MODULE).ALL_EXPERTS_FUNCTIONS


def default_choice() -> str:
    """Each version of transformers that has "auto" has it as its default."""
    return "auto" if "auto" in _table() else "grouped_mm"


def register_experts() -> None:
    """
    Lets transformers take experts_implementation="ovd". It imports transformers. If ovd's shim
    cannot be loaded, the name stands for transformers' default.
    """
    from ovd.torch._experts.forward import experts_forward

    _table().register(_NAME, experts_forward if _native.load() else _table()[default_choice()])


def _experts(modules: Modules) -> Modules:
    return [(name, each) for name, each in modules if all(mark in vars(each) for mark in _MARKS)]


def _configs(modules: Modules) -> list[Any]:
    """Those of the enclosing models too, or generate() would hand their choice down."""
    return [vars(module)["config"] for _, module in modules if "config" in vars(module)]


def choice_of(config: Any) -> str | None:
    return getattr(config, "_experts_implementation", None)


def _obstacle(experts: Modules, configs: list[Any]) -> str | None:
    """What keeps the whole model from changing, as its modules share their config."""
    from ovd.torch._experts.probe import has_own_table

    if not _native.load():
        return "ovd's shim could not be loaded"
    register_experts()
    if any(getattr(config, "quantization_config", None) for config in configs):
        return "the model is quantised"
    if any(has_own_table(kind, _NAME) for kind in {type(module) for _, module in experts}):
        return "the model has experts implementations of its own"
    return None


def _reason_to_leave(module: nn.Module, obstacle: str | None) -> str | None:
    from ovd.torch._experts.verdicts import verdict

    choice = choice_of(module.config)
    if obstacle and choice != _NAME:
        return obstacle
    if choice != _NAME and choice not in _REPLACEMENTS:
        return f"the experts implementation is {choice!r}"
    return verdict(module).reason


def switch(modules: Modules) -> tuple[list[str], dict[str, str]]:
    """
    The names of the experts modules that now use ovd, and why each other does not. A module that
    fails its probe may share a config that changes: its calls then go to what it had before.
    """
    experts, configs = _experts(modules), _configs(modules)
    if not experts:
        return [], {}
    obstacle = _obstacle(experts, configs)
    reasons = {name: _reason_to_leave(module, obstacle) for name, module in experts}
    if any(not reasons[name] and choice_of(each.config) != _NAME for name, each in experts):
        for config in configs:
            if replacement := _REPLACEMENTS.get(choice_of(config) or ""):
                # The public setter would also overwrite the choices of the configs within it.
                config._experts_implementation_internal = replacement
    left = {name: reason for name, reason in reasons.items() if reason}
    return [name for name in reasons if name not in left], left


def switch_back(modules: Modules) -> list[str]:
    """Undoes switch(), and returns the names of the experts modules whose config changes."""
    experts = _experts(modules)
    names = [name for name, each in experts if isinstance(choice_of(each.config), Patched)]
    for config in _configs(modules):
        if isinstance(choice := choice_of(config), Patched):
            config._experts_implementation_internal = choice.previous()
    return names
