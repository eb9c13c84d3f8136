"""
What a probe passes as `self`. It has a module's settings and made-up tensors, and notes each
attribute that is read. So the module itself need hold no data, and is never changed.
"""

import copy
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ovd.torch._norms.code_watch import CodeWatch
from ovd.torch._norms.refusal import Refusal
from ovd.torch._norms.settings import Settings, is_plain, runs_code


class _Object:
    """Stands in for an object that the module holds, such as a config."""

    def __init__(self, read: Callable[[str], object]) -> None:
        self._read = read

    def __getattribute__(self, name: str) -> object:
        return object.__getattribute__(self, "_read")(name)

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal("it uses a setting that ovd cannot watch")

    __eq__ = __ne__ = __bool__ = __hash__ = __repr__ = __call__ = __getitem__ = _refuse


class Reader:
    """`sample` makes the tensor that takes the place of one of the module's."""

    def __init__(
        self,
        module: nn.Module,
        stock: type[nn.Module],
        training: bool,
        settings: Settings,
        watch: CodeWatch,
        sample: Callable[[str, Tensor], Tensor],
    ) -> None:
        self._module, self._stock, self._settings = module, stock, settings
        self._watch, self._sample = watch, sample
        self._known: dict[str, object] = {"training": training, "__class__": stock}

        def read(_: object, name: str) -> object:
            return self._read_own(name)

        def absent(_: object, name: str) -> NoReturn:
            raise AttributeError(name)

        # It is a subclass so that super() works. It must not run a finaliser of the module's.
        members = {"__getattribute__": read, "__getattr__": absent, "__del__": lambda _: None}
        self.stand_in: Any = object.__new__(type(stock.__name__, (stock,), members))

    def close(self) -> None:
        """The stand-in's class is collected late, and must not keep the module's weights."""
        vars(self).clear()

    def _read_own(self, name: str) -> object:
        found = inspect.getattr_static(self._stock, name, None)
        if isinstance(found, property):
            self._watch.watch_class_attribute(self._stock, name)
            return self._watch.enter(found.fget, self.stand_in)
        if name not in self._known:
            with torch._C.DisableTorchFunction():
                self._known[name] = self._read(self._module, "", name)
        return self._known[name]

    def _read(self, owner: object, prefix: str, name: str) -> object:
        path = prefix + name
        if runs_code(owner, name) and not (
            owner is self._module and is_parametrized(self._module, name)
        ):
            self._watch.refuse(f"it uses self.{path}")
        try:
            value = getattr(owner, name)
        except AttributeError:
            self._settings.add_absent(path)
            raise
        if isinstance(value, Tensor) and not prefix:
            self._settings.add_tensor(name, value)
            return self._sample(name, value)
        if isinstance(value, MethodType) and value.__self__ is self._module:
            self._settings.add_attribute(f"{path}.__func__", value.__func__)
            self._watch.meet(value.__func__)
            return MethodType(value.__func__, self.stand_in)
        if is_plain(value):
            self._settings.add_attribute(path, value)
            self._watch.meet(value)
            return copy.deepcopy(value)
        self._settings.add_attribute(f"{path}.__class__", value.__class__)
        if callable(value) or isinstance(value, Tensor):
            self._watch.refuse(f"it uses self.{path}")
        return _Object(lambda inner: self._read(value, f"{path}.", inner))
