"""Makes the norms and experts of a transformers model use ovd."""

import re
from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from ovd.torch import _native
from ovd.torch._experts.switch import switch, switch_back
from ovd.torch._norm_class import PatchedNorm, change_class, patched_class, runs_its_class
from ovd.torch._norm_formula import Formula, Prober

_NORM_NAME = re.compile(r"rms_?norm|l2norm", re.IGNORECASE)
# Only these families are patched. A probe cannot see what a class does on another device or in
# another mode, and their norms are known to have no such branches.
_FAMILIES = re.compile(
    r"transformers\.models\.\w*(llama|mistral|ministral|mixtral|pixtral|voxtral|qwen|gemma)"
)


def _describe(kind: str, patched: list[str], left: dict[str, str]) -> str:
    total = len(patched) + len(left)
    if not total:
        return f"no {kind} modules"
    parts = [f"patched {len(patched)} of {total} {kind} modules"]
    for reason, count in Counter(left.values()).items():
        first = next(name for name in left if left[name] == reason) or "the model"
        others = f" and {count - 1} more" if count > 1 else ""
        parts.append(f"left {first}{others}: {reason}")
    return "; ".join(parts)


@dataclass
class PatchReport:
    """
    What patch() did, by each module's name in the model. `patched` lists the norms that use ovd,
    and `left` gives the reason for each that does not. `experts` and `experts_left` are the same
    for experts modules.
    """

    patched: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    experts: list[str] = field(default_factory=list)
    experts_left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        text = _describe("RMSNorm", self.patched, self.left)
        if self.experts or self.experts_left:
            text += "; " + _describe("experts", self.experts, self.experts_left)
        return text


def _examine(module: nn.Module, prober: Prober) -> Formula | str:
    if isinstance(module, nn.RMSNorm):
        return "torch.nn.RMSNorm is covered by the aten hook of enable()"
    if not _FAMILIES.match(type(module).__module__):
        return f"{type(module).__name__} is not of transformers' Llama, Mistral, Qwen or Gemma"
    if not runs_its_class(module):
        return "something else has replaced its forward"
    return prober.formula(module)


def _modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    return list(model.named_modules())


def patch_norms(model: nn.Module) -> PatchReport:
    modules, report, prober = _modules(model), PatchReport(), Prober()
    loaded = _native.load() is not None
    for name, module in modules:
        if isinstance(module, PatchedNorm):
            report.patched.append(name)
        elif isinstance(module, nn.RMSNorm) or _NORM_NAME.search(type(module).__name__):
            found = _examine(module, prober) if loaded else "ovd's shim could not be loaded"
            if isinstance(found, str):
                report.left[name] = found
            else:
                stock: type = type(module)
                change_class(module, patched_class(stock, found))
                report.patched.append(name)
    return report


def patch(model: nn.Module) -> PatchReport:
    """
    Makes the model's Llama, Mistral, Qwen and Gemma norms use ovd, in place. Each keeps its
    rounding and output dtype, and runs its own code whenever ovd does not serve a call. Experts
    that use transformers' "auto" or "grouped_mm" implementation change to "ovd", if a probe shows
    that it agrees with their own code.
    """
    report = patch_norms(model)
    report.experts, report.experts_left = switch(_modules(model))
    return report


def unpatch(model: nn.Module) -> list[str]:
    """Gives the model's patched norms and experts their own code back, and returns their names."""
    modules, restored = _modules(model), []
    for name, module in modules:
        # Skip a class that another library has since derived from ours, which would lose its
        # changes.
        if isinstance(module, PatchedNorm) and PatchedNorm in type(module).__bases__:
            change_class(module, module.stock_class)
            restored.append(name)
    return restored + switch_back(modules)
