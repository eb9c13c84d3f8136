"""
Python runs this as it starts, because ovd-run has put this folder on its path. It turns ovd on if
the process ever imports torch, and then gives way to any sitecustomize that it hides.

Any Python 3 may run it, and it imports nothing that Python has not imported already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec

_FOLDER = os.path.dirname(os.path.realpath(__file__))
_OLDEST_PYTHON, _OLDEST_TORCH = (3, 11), (2, 10)


def _give_up(why: str) -> None:
    """Says so once, and not again in each process that this one starts."""
    line = "ovd: the job runs without ovd: " + " ".join(why.split())
    if os.environ.get("OVD_RUN_SAID") != line and sys.__stderr__:
        import contextlib

        os.environ["OVD_RUN_SAID"] = line
        with contextlib.suppress(OSError):
            os.write(2, os.fsencode(line + "\n"))


def _start(_: object) -> None:
    try:
        from ovd.torch import _startup

        _startup.start_in_background(_give_up)
    except Exception as error:
        _give_up(repr(error))


def _import_ovd(torch: object) -> None:
    from ovd import _core, _imports

    if _core.is_disabled():
        return
    try:
        version = str(vars(torch)["__version__"])
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
            _give_up("it needs PyTorch 2.10 or later, and this is " + version)
            return
        # The job may be importing ovd.torch itself, and that in turn torch.
        _imports.when_imported("ovd.torch", _start)
        __import__("ovd.torch")
    except Exception as error:
        _give_up(repr(error))


class _Finder:
    def __init__(self) -> None:
        self._awaits_torch = bool(os.environ.get("OVD_RUN"))

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "ModuleSpec | None":
        if name == "ovd":
            return self._find_ovd()
        if name == "torch" and self._awaits_torch:
            self._awaits_torch = False
            return self._watch_torch()
        return None

    def _find_ovd(self) -> "ModuleSpec | None":
        """The job's own module of that name, or else the package that ovd-run came with."""
        from importlib.machinery import PathFinder

        # Two installations of ovd may each have put a finder there.
        others = [
            each
            for each in sys.meta_path
            if hasattr(each, "find_spec") and not hasattr(each, "_find_ovd")
        ]
        found = next(filter(None, (each.find_spec("ovd", None) for each in others)), None)
        if found and found.has_location:
            return found
        ours = PathFinder.find_spec("ovd", [os.path.dirname(os.path.dirname(_FOLDER))])
        # A plain folder named ovd, such as a checkout, keeps whatever modules it has.
        if found and ours and ours.submodule_search_locations:
            ours.submodule_search_locations.extend(found.submodule_search_locations or ())
        return ours

    def _watch_torch(self) -> "ModuleSpec | None":
        if sys.version_info < _OLDEST_PYTHON:
            _give_up("it needs Python 3.11 or later, and this is " + sys.version.split()[0])
            return None
        spec = self._find_ovd()
        origin = spec.origin if spec and spec.origin else ""
        if not os.path.isdir(os.path.join(os.path.dirname(origin), "_site")):
            _give_up(origin + " is not a version of ovd that ovd-run can use")
            return None

        from ovd import _imports

        _imports.when_imported("torch", _import_ovd)
        return _imports.finder.find_spec("torch", None)


sys.meta_path.insert(0, _Finder())
sys.path[:] = [each for each in sys.path if os.path.realpath(each) != _FOLDER]
# If there is no other, this raises the ImportError that Python expects, and ignores.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
