"""
The classes of the norm modules that ovd has patched, or has left and counts. Only a module's class
changes. So it keeps its parameters, hooks and other state, and a copy of it calls its own forward,
not the original's.
"""

import copy
import copyreg
import functools
from abc import ABCMeta
from collections.abc import Iterator
from types import MethodType
from typing import Any, ClassVar

from torch import nn

from ovd.torch._norms.forward import counting, serving

REPLACED = "something else has replaced its forward"
_CUSTOMISATIONS = ("__init_subclass__", "__reduce__", "__reduce_ex__", "__deepcopy__", "__copy__")


class PatchedNorm(nn.Module):
    stock_class: ClassVar[type[nn.Module]]
    # Why its modules run their own code, or empty if they use ovd.
    _ovd_left: ClassVar[str]

    def __reduce__(self) -> tuple[Any, ...]:
        """
        Pickles exactly as the stock class does, so that what is saved loads without ovd. pickle
        checks that the object has the class that is named, and then asks for its list's items.
        """
        patched, stock = type(self), self.stock_class

        def restore_class() -> Iterator[object]:
            self.__class__ = patched
            yield from ()

        self.__class__ = stock  # type: ignore[assignment]
        return copyreg.__newobj__, (stock,), self.__getstate__(), restore_class()  # type: ignore[attr-defined, no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> "PatchedNorm":
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.stock_class.__getstate__(self), memo))  # type: ignore[no-untyped-call]
        return clone

    def __prepare_scriptable__(self) -> Any:
        """TorchScript compiles a class's source, so the module gets its own class back."""
        change_class(self, self.stock_class)
        return getattr(self, "__prepare_scriptable__", lambda: self)()


class _Twin(ABCMeta):
    """
    Makes a class equal to its stock class, since jobs look modules up by their type. As an ABCMeta,
    it lets a job derive from such a class and from an abstract one.
    """

    def __eq__(cls, other: object) -> bool:
        return isinstance(other, type) and _original(cls) is _original(other)

    def __hash__(cls) -> int:
        return type.__hash__(_original(cls))


def _original(kind: type) -> Any:
    return vars(kind)["stock_class"] if "_ovd_left" in vars(kind) else kind


def stock_class(module: nn.Module) -> Any:
    """The module's class, unless that is ovd's. One that is derived from ovd's is not."""
    return _original(type(module))


def reason_left(module: nn.Module) -> str | None:
    """Empty for a patched module, and None for one whose class is not derived from ovd's."""
    return getattr(type(module), "_ovd_left", None)


def can_derive_from(stock: type[nn.Module]) -> bool:
    """False if the class would notice a subclass, or copies itself in a way of its own."""
    bases = [base for base in stock.__mro__ if base not in nn.Module.__mro__]
    return type(stock) in (type, ABCMeta) and not any(
        name in vars(base) for base in bases for name in _CUSTOMISATIONS
    )


@functools.cache
def derived_class(stock: type[nn.Module], reason: str) -> type[nn.Module]:
    """With a reason, its modules run their own code, and each call is counted."""
    members: dict[str, object] = {
        # Libraries recognise a norm by these and by its name, as when they initialise weights.
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "stock_class": stock,
        "_ovd_left": reason,
    }
    method = "_call_impl" if reason == REPLACED else "forward"
    members[method] = counting(stock, method, reason) if reason else serving(stock)
    return _Twin(stock.__name__, (PatchedNorm, stock), members)  # type: ignore[return-value]


def _pickle_class(kind: type) -> Any:
    """A class is pickled by its name, which leads to the stock class."""
    stock = _original(kind)
    return kind.__qualname__ if stock is kind else (copy.copy, (stock,))


copyreg.pickle(_Twin, _pickle_class)


def _forward_name(module: nn.Module) -> str:
    """The attribute that holds the module's own forward. accelerate moves it to _old_forward."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def runs_its_class(module: nn.Module) -> bool:
    own = MethodType(type(module).forward, module)
    return bool(vars(module).get(_forward_name(module), own) == own)


def change_class(module: nn.Module, new: type[nn.Module]) -> None:
    bound = MethodType(type(module).forward, module)
    for name in ("forward", "_old_forward"):
        if vars(module).get(name) == bound:
            vars(module)[name] = MethodType(new.forward, module)
    module.__class__ = new
