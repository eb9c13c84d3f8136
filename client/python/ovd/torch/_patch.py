"""Makes the norms and experts of a model use ovd."""

from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from ovd.torch import _native
from ovd.torch._experts.switch import switch, switch_back
from ovd.torch._norms import switch as norms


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


def _modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    return list(model.named_modules())


def patch_without_loading(model: nn.Module) -> PatchReport:
    """patch(), for a job that must not wait for the shim. Until then, norms run their own code."""
    modules, report = _modules(model), PatchReport()
    for name, module in modules:
        reason = norms.switch(module)
        if reason:
            report.left[name] = reason
        elif reason is not None:
            report.patched.append(name)
    report.experts, report.experts_left = switch(modules)
    return report


def patch(model: nn.Module) -> PatchReport:
    """
    Makes the model's RMS norms use ovd, in place, if a probe shows that ovd computes what their own
    code does. Each keeps its rounding and output dtype, and runs its own code whenever ovd does not
    serve a call. Experts that use transformers' "auto" or "grouped_mm" implementation change to
    "ovd", if a probe shows that it agrees with their own code.
    """
    modules = _modules(model)
    if _native.load():
        return patch_without_loading(model)
    reason = _native.why_unavailable()
    left = {name: reason for name, module in modules if norms.is_norm(module)}
    return PatchReport([], left, *switch(modules))


def unpatch(model: nn.Module) -> list[str]:
    """Gives the model's patched norms and experts their own code back, and returns their names."""
    modules = _modules(model)
    return [name for name, module in modules if norms.switch_back(module)] + switch_back(modules)
