"""Calls a function on a module once the job has imported it, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]

_waiting: dict[str, list[Callback]] = {}


def _notify(name: str, module: ModuleType) -> None:
    for callback in _waiting.pop(name, ()):
        callback(module)


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _notify(name, module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Asks the later finders, since an editable install has one of its own."""
        if not _waiting.get(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


finder = _Finder()


def _watch_import_under_way(module: ModuleType, spec: ModuleSpec) -> None:
    """Its loader is running already. Python's last step will be to clear a flag of the spec."""
    kind = type(spec)

    def set_attribute(_: object, name: str, value: object) -> None:
        object.__setattr__(spec, name, value)
        if name == "_initializing" and not value:
            spec.__class__ = kind
            # A module that has failed is gone, and the finder sees any second attempt.
            if spec.name in sys.modules:
                _notify(spec.name, module)

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_attribute})


def when_imported(name: str, callback: Callback) -> None:
    """Calls `callback` at once if the module is loaded, and otherwise at the end of its import."""
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    if module and not getattr(spec, "_initializing", False):
        callback(module)
        return
    if module and spec and not _waiting.get(name):
        _watch_import_under_way(module, spec)
    _waiting.setdefault(name, []).append(callback)
    if finder not in sys.meta_path:
        sys.meta_path.insert(0, finder)


def cancel(name: str, callback: Callback) -> None:
    if callback in _waiting.get(name, ()):
        _waiting[name].remove(callback)
