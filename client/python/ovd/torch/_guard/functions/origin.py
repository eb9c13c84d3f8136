"""Where a module comes from: an installed package, or the user's own files."""

import functools
import gc
import hashlib
import os
import sys
from importlib import machinery
from pathlib import Path
from types import BuiltinFunctionType, ModuleType

_FILE_LOADERS = (
    machinery.SourceFileLoader,
    machinery.SourcelessFileLoader,
    machinery.ExtensionFileLoader,
    machinery.NamespaceLoader,
    type(None),
)


def find_spec(name: str) -> machinery.ModuleSpec | None:
    """What a new process would import. Unlike importlib's function, this imports no parent."""
    parent, path = name.rpartition(".")[0], None
    if parent:
        spec = find_spec(parent)
        path = spec.submodule_search_locations if spec else None
        if not path:
            return None
    for finder in sys.meta_path:
        try:
            if spec := finder.find_spec(name, path):
                return spec
        except (AttributeError, ImportError, KeyError, ValueError):
            continue
    return None


@functools.cache
def _distributions(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.endswith(".dist-info")]
    except OSError:
        return []


def _release_in(folder: Path, file: Path) -> str | None:
    relative = file.relative_to(folder)
    top = relative.parts[0]
    # A distribution is usually named after its package, which saves reading the others' records.
    stem = top.partition(".")[0].lower()
    for name in sorted(_distributions(folder), key=lambda each: (stem not in each.lower(), each)):
        try:
            record = (folder / name / "RECORD").read_text(errors="replace")
        except OSError:
            continue
        if f"\n{relative}" in f"\n{record}":
            # Builds from two commits may have one version. Their files' hashes differ.
            files = [line for line in record.splitlines() if line.startswith(top)]
            listed = "".join(sorted(line for line in files if ".pyc," not in line))
            return f"{name} {hashlib.sha256(listed.encode()).hexdigest()}"
    return None


@functools.cache
def release_of_file(location: str) -> str | None:
    file = Path(location).absolute()
    for folder in file.parents:
        if found := _release_in(folder, file):
            return found
        if folder.name in ("site-packages", "dist-packages"):
            # A system's package manager leaves no record of the files.
            return f"{file.relative_to(folder)} {file.exists() and file.stat().st_mtime_ns}"
    return None


def release(module: str | None) -> str | None:
    """The version of the installed package that has a module. None if it is the user's own."""
    top = (module or "__main__").partition(".")[0]
    if top == "ovd":
        return top
    if top == "torch":
        torch = sys.modules[top]
        return f"torch {torch.__version__} {torch.version.git_version} {torch.version.cuda}"
    if top in ("__main__", "__mp_main__"):
        return None
    spec = getattr(sys.modules.get(top), "__spec__", None) or find_spec(top)
    location = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    if top in sys.stdlib_module_names and (
        location in (None, "built-in", "frozen") or str(location).startswith(sys.base_prefix)
    ):
        return "python"
    return release_of_file(location) if location else None


def is_importable(module: str | None) -> bool:
    """Whether a new process that imports this name gets the module that this process has."""
    if module is None or not isinstance(sys.modules.get(module), ModuleType):
        return False
    if release(module):
        return True
    if module in ("__main__", "__mp_main__"):
        return False
    loaded, found = getattr(sys.modules[module], "__spec__", None), find_spec(module)
    return bool(
        loaded and found and loaded.origin == found.origin and type(loaded.loader) in _FILE_LOADERS
    )


def is_extension(module: ModuleType) -> bool:
    return str(vars(module).get("__file__")).endswith(tuple(machinery.EXTENSION_SUFFIXES))


@functools.lru_cache(maxsize=256)
def module_of(function: BuiltinFunctionType) -> ModuleType | None:
    """An extension that was loaded by its path, as by load_inline, is not in sys.modules."""
    name = function.__module__
    if not name or name in sys.modules:
        return sys.modules.get(name or "")
    modules = (each for each in gc.get_objects() if type(each) is ModuleType)
    return next((each for each in modules if vars(each).get(function.__name__) is function), None)


def module_at(file: str) -> str | None:
    """The name of the module that was loaded from a file."""
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == file:
            return name
    return None
