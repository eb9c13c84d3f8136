"""
Registers "ovd" as an experts implementation, and moves models to it and back. The modules that
import transformers are imported only when they are needed.
"""

from typing import Any

from torch import nn

from ovd.torch import _late_start, _native
from ovd.torch._experts.choice import (
    NAME,
    REPLACEMENTS,
    Patched,
    choice_of,
    default_choice,
    implementations,
)

# transformers sets these on each module whose implementation can be chosen.
_EXPERTS_ATTRIBUTES = ("config", "has_gate", "has_bias", "is_transposed")

Modules = list[tuple[str, nn.Module]]


def _may_have_shim() -> bool:
    return _late_start.is_pending() or _native.load() is not None


def register_experts() -> None:
    """
    Lets transformers take experts_implementation="ovd". It imports transformers. If ovd's shim
    cannot be loaded, the name stands for transformers' default.
    """
    from ovd.torch._experts.forward import experts_forward

    implementations().register(
        NAME, experts_forward if _may_have_shim() else implementations()[default_choice()]
    )


def _experts(modules: Modules) -> Modules:
    return [
        (name, each)
        for name, each in modules
        if all(mark in vars(each) for mark in _EXPERTS_ATTRIBUTES)
    ]


def _configs(modules: Modules) -> list[Any]:
    """All configs, including those of enclosing models, whose choice generate() hands down."""
    return [vars(module)["config"] for _, module in modules if "config" in vars(module)]


def _obstacle(experts: Modules, configs: list[Any]) -> str | None:
    """A reason for which no module of the model may change, since they all share a config."""
    from ovd.torch._experts.probe import has_own_table

    if not _may_have_shim():
        return _native.why_unavailable()
    register_experts()
    if any(getattr(config, "quantization_config", None) for config in configs):
        return "the model is quantised"
    if any(has_own_table(kind, NAME) for kind in {type(module) for _, module in experts}):
        return "the model has experts implementations of its own"
    return None


def _reason_to_leave(module: nn.Module, obstacle: str | None) -> str | None:
    from ovd.torch._experts.verdicts import verdict

    choice = choice_of(module.config)
    if obstacle and choice != NAME:
        return obstacle
    if choice != NAME and choice not in REPLACEMENTS:
        return f"the experts implementation is {choice!r}"
    # The probe needs the shim. Each call checks the verdict, so the probe can wait until then.
    return None if _late_start.is_pending() else verdict(module).reason


def switch(modules: Modules) -> tuple[list[str], dict[str, str]]:
    """
    Switches a model to ovd. Returns the names of the experts modules that use it, and the reason
    for each that does not. A module that fails its probe may share a config that changes. Its calls
    then still go to the implementation that it had.
    """
    experts, configs = _experts(modules), _configs(modules)
    if not experts:
        return [], {}
    obstacle = _obstacle(experts, configs)
    reasons = {name: _reason_to_leave(module, obstacle) for name, module in experts}
    if any(not reasons[name] and choice_of(each.config) != NAME for name, each in experts):
        for config in configs:
            if replacement := REPLACEMENTS.get(choice_of(config) or ""):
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
