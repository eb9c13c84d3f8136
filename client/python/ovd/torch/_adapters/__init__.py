"""Guards the kernels of other libraries, in a job that does not know of ovd.

Each adapter has a table, MODULES, from the name of a library's module to a function that patches
that module. The function leaves on an ExitStack whatever undoes its changes.
"""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType

from ovd import _core, _imports

_undo: contextlib.ExitStack | None = None


def _adapt(
    patch: Callable[[ModuleType, contextlib.ExitStack], None],
    undo: contextlib.ExitStack,
    module: ModuleType,
) -> None:
    try:
        patch(module, undo)
    except Exception as error:
        # Any release may change a library's insides, and that must not fail the job's import.
        _core.warn(f"ovd does not know this version of {module.__name__}, so leaves it: {error}")


def enable() -> None:
    """Patches the libraries that the job has imported, and the others when it imports them."""
    global _undo
    from ovd.torch._adapters import deep_gemm, liger, patching, quack, torch_native
    from ovd.torch._guard.serving import registry

    if _undo or registry.is_unguarded():
        return
    _undo = contextlib.ExitStack()
    patching.switch.is_on = True
    _undo.callback(setattr, patching.switch, "is_on", False)
    for adapter in (torch_native, liger, quack, deep_gemm):
        for name, patch in adapter.MODULES.items():
            callback = functools.partial(_adapt, patch, _undo)
            _undo.callback(_imports.cancel, name, callback)
            _imports.when_imported(name, callback)


def disable() -> None:
    global _undo
    undo, _undo = _undo, None
    if undo:
        undo.close()
