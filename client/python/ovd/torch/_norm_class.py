"""
The classes of patched norm modules. Patching changes only a module's class. So it keeps its
parameters, hooks and other state, and a copy of it calls its own forward, not the original's.
"""

import copy
import copyreg
import functools
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import nn

from ovd.torch._norm_formula import Formula
from ovd.torch._norm_forward import module_rms_norm


class PatchedNorm(nn.Module):
    stock_class: ClassVar[type[nn.Module]]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the stock class, so that what is saved loads without ovd."""
        rebuild = copyreg._reconstructor  # type: ignore[attr-defined]
        return rebuild, (self.stock_class, object, None), self.__getstate__()  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> "PatchedNorm":
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(nn.Module.__getstate__(self), memo))  # type: ignore[no-untyped-call]
        return clone


@functools.cache
def patched_class(stock: type[nn.Module], formula: Formula) -> type[nn.Module]:
    eps_name, weighted, weight_offset, round_before_weight = formula

    def forward(self: Any, x: Any = None, **named: Any) -> Any:
        if named or type(x) is not torch.Tensor:
            return stock.forward(self, **named) if x is None else stock.forward(self, x, **named)
        # Look in _parameters first, as Module.__getattr__ is slow. Wrappers such as DataParallel
        # move the weight elsewhere.
        weight = self._parameters.get("weight")
        if weight is None and weighted:
            weight = self.weight
        dtype = x.dtype
        if round_before_weight and weight.dtype != dtype:
            dtype = torch.promote_types(dtype, weight.dtype)
        eps = getattr(self, eps_name)
        y = module_rms_norm(x, weight, eps, weight_offset, round_before_weight, dtype)
        return stock.forward(self, x) if y is None else y

    # Keep the name, by which transformers recognises a norm when it initialises weights.
    return type(stock.__name__, (PatchedNorm, stock), {"forward": forward, "stock_class": stock})


def _forward_name(module: nn.Module) -> str:
    """The attribute that holds the module's own forward. accelerate moves it to _old_forward."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def runs_its_class(module: nn.Module) -> bool:
    return bool(getattr(module, _forward_name(module)) == MethodType(type(module).forward, module))


def change_class(module: nn.Module, new: type[nn.Module]) -> None:
    bound = MethodType(type(module).forward, module)
    for name in ("forward", "_old_forward"):
        if vars(module).get(name) == bound:
            vars(module)[name] = MethodType(new.forward, module)
    module.__class__ = new
