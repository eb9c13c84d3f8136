"""
Finds the shim, or has it compiled. PyTorch has no stable C++ ABI, so it is built for the
installed one.

Whoever compiles into the cache holds a lock on a file there, so ranks that start together share one
compile. The lock is released if its holder dies. The file holds the message of a failed compile.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import BinaryIO

import torch

from ovd._core import LIBOVD, PACKAGE
from ovd.torch import _capacity, _compiler

SOURCES = Path(__file__).with_name("shim")
# Where pip leaves the shim, if it found PyTorch when it built the package.
PACKAGED = Path(__file__).with_name("compiled")

# With more units than this, the one with the most headers still takes as long.
_MAX_UNITS = 8
# Twice what a unit takes, since the job's own use of memory may be growing.
_BYTES_PER_UNIT = 2 << 30

# The shims whose compile this process has left to another. If that fails, this one does not retry.
_awaited: set[Path] = set()


def _cache_folder() -> Path:
    usual = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    if usual.startswith("~") and not os.environ.get("OVD_CACHE"):
        raise FileNotFoundError(errno.ENOENT, "This user has no home folder", usual)
    return Path(os.environ.get("OVD_CACHE") or Path(usual, "ovd")).absolute()


def _flags() -> list[str]:
    """The compiler's flags, except those that name a path. They count in the cache's key."""
    flags = ["-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-plt"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    return [*flags, "-DOVD_TORCH_CUDA"] if torch.version.cuda else flags


def _link_flags() -> list[str]:
    flags = ["-shared", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    return [*flags, "-ltorch_cuda"] if torch.version.cuda else flags


@functools.cache
def _name() -> str:
    digest = hashlib.sha256(
        repr((torch.version.git_version, platform.machine(), _flags(), _link_flags())).encode()
    )
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    digest.update(sources)
    # Not every header in the folder, since an installed package has more than one being built.
    for name in sorted(set(re.findall(rb"#include <(ovd\w*\.h)>", sources))):
        digest.update((PACKAGE / "include" / name.decode()).read_bytes())
    return f"torch-{torch.__version__}-{digest.hexdigest()[:16]}.so"


def _path() -> Path:
    """Where the shim is, or else where it will be."""
    packaged = PACKAGED / _name()
    return packaged if packaged.exists() else _cache_folder() / _name()


def _find_compiler() -> list[str]:
    named = os.environ.get("CXX", "").strip() or "c++"
    try:
        words = shlex.split(named)
    except ValueError:
        words = [named]
    if not shutil.which(words[0]):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), words[0])
    return words


def _job(output: Path) -> _compiler.Job:
    root = Path(torch.__file__).parent
    folders = [f"-I{SOURCES}", f"-I{PACKAGE / 'include'}", f"-isystem{root / 'include'}"]
    # Error messages name their source files, and pip builds in a temporary folder.
    folders += [f"-ffile-prefix-map={folder}={folder.name}" for folder in (PACKAGE, root)]
    # One core is left to the job.
    units = min(_MAX_UNITS, _capacity.cores() - 1, _capacity.free_bytes() // _BYTES_PER_UNIT)
    return _compiler.Job(
        compiler=_find_compiler(),
        flags=[*folders, *_flags()],
        link_flags=[str(LIBOVD), f"-L{root / 'lib'}", *_link_flags()],
        sources=[source.name for source in sorted(SOURCES.glob("*.cpp"))],
        unit_count=max(units, 1),
        output=str(output),
    )


def _open_lock(path: Path) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return open(path.with_suffix(".lock"), "a+b", buffering=0)


def _try_lock(lock: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_held(lock: BinaryIO) -> bool:
    """Whether a process that compiles holds it. Those that only ask share it, for a moment."""
    if not _try_lock(lock, fcntl.LOCK_SH):
        return True
    fcntl.flock(lock, fcntl.LOCK_UN)
    return False


def _take(lock: BinaryIO) -> bool:
    """Returns False if another process is compiling."""
    while not _try_lock(lock, fcntl.LOCK_EX):
        if _is_held(lock):
            return False
    return True


def _awaited_failure(path: Path, lock: BinaryIO) -> str:
    lock.seek(0)
    return lock.read().decode(errors="replace") if path in _awaited else ""


def _detach(job: _compiler.Job, lock: BinaryIO) -> None:
    """The shell exits at once, so the compile is not this process's child. It inherits the lock."""
    program = [sys.executable, "-I", "-S", _compiler.__file__, json.dumps(job)]
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", *program],
        stdin=subprocess.DEVNULL,
        stdout=lock,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def last_failure() -> str:
    """The message of the latest compile, if that failed. start() and shim() erase it."""
    try:
        return _path().with_suffix(".lock").read_text(errors="replace")
    except OSError:
        return ""


def start() -> bool:
    """
    Returns True if the shim is there. If not, sees that it is being compiled in the background,
    unless that has already failed, and returns False. Raises OSError without a compiler or a cache.
    """
    path = _path()
    if path.exists():
        return True
    job = _job(path)
    with _open_lock(path) as lock:
        if _take(lock):
            if path.exists():
                return True
            if not _awaited_failure(path, lock):
                lock.truncate(0)
                _detach(job, lock)
    _awaited.add(path)
    return False


def is_building() -> bool:
    """Whether any process is compiling the shim, so that shim() would wait for it."""
    with contextlib.suppress(OSError):
        path = _path()
        with open(path.with_suffix(".lock"), "rb") as lock:
            if not path.exists() and _is_held(lock):
                _awaited.add(path)
                return True
    return False


def shim() -> Path:
    """
    Returns the path of the shim. If it is not there, waits for the compile that is under way, or
    else compiles it. Raises OSError or subprocess.SubprocessError.
    """
    path = _path()
    if path.exists():
        return path
    with _open_lock(path) as lock:
        if not _take(lock):
            _awaited.add(path)
            _say(f"waiting for the compile for PyTorch {torch.__version__}, which is done once")
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if not path.exists():
                _compile_here(path, lock)
        finally:
            # Closing would not do, if another thread has forked meanwhile.
            fcntl.flock(lock, fcntl.LOCK_UN)
    return path


def _say(message: str) -> None:
    if os.isatty(2):
        print(f"ovd: {message}", file=sys.stderr)


def _compile_here(path: Path, lock: BinaryIO) -> None:
    if failure := _awaited_failure(path, lock):
        raise subprocess.SubprocessError(failure)
    job = _job(path)
    lock.truncate(0)
    _say(f"compiling for PyTorch {torch.__version__}, once")
    try:
        _compiler.run(job)
    except subprocess.SubprocessError as error:
        lock.write(str(error).encode(errors="replace"))
        raise


def compile_into_package() -> None:
    """For the build of a wheel. A build folder that is reused may have this shim, or stale ones."""
    path = PACKAGED / _name()
    if not path.exists():
        shutil.rmtree(PACKAGED, ignore_errors=True)
        PACKAGED.mkdir()
        _compiler.run(_job(path))
