"""Compiles the shim. PyTorch has no stable C++ ABI, so it is built for the installed one."""

import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from ovd._core import LIBOVD, PACKAGE

SOURCES = Path(__file__).with_name("shim")
COMPILE_TIMEOUT_S = 600


def _cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "ovd"
    return Path(os.environ.get("OVD_CACHE") or usual).absolute()


def _flags() -> list[str]:
    """The compiler's flags, except those that name a path. They count in the cache's key."""
    flags = ["-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-lc10", "-ltorch_cpu"]
    flags.append("-fno-plt")
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    return [*flags, "-DOVD_TORCH_CUDA", "-ltorch_cuda"] if torch.version.cuda else flags


def _name() -> str:
    digest = hashlib.sha256(
        repr((torch.version.git_version, platform.machine(), _flags())).encode()
    )
    for path in [*sorted(SOURCES.iterdir()), *sorted((PACKAGE / "include").glob("ovd*.h"))]:
        digest.update(path.read_bytes())
    return f"torch-{torch.__version__}-{digest.hexdigest()[:16]}.so"


def _compile(output: Path) -> None:
    root = Path(torch.__file__).parent
    # All sources are compiled as one unit, since parsing PyTorch's headers takes most of the time.
    unit = "".join(f"#include <{source.name}>\n" for source in sorted(SOURCES.glob("*.cpp")))
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-x", "c++", "-", "-x", "none", str(LIBOVD), "-o", str(output)),
        *(f"-I{SOURCES}", f"-I{PACKAGE / 'include'}", f"-isystem{root / 'include'}"),
        f"-L{root / 'lib'}",
        *_flags(),
    ]
    done = subprocess.run(
        command,
        input=unit,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=COMPILE_TIMEOUT_S,
    )
    if done.returncode:
        raise subprocess.SubprocessError(f"{command[0]} failed:\n{done.stderr[-2000:]}")


def shim() -> Path:
    """
    Returns the path of the shim, and compiles it first if it is not in the cache. Raises OSError or
    subprocess.SubprocessError.
    """
    path = _cache_folder() / _name()
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    # Ranks that start together share one compile. The lock is released if its holder dies.
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            if os.isatty(2):
                print(f"ovd: compiling for PyTorch {torch.__version__}, once", file=sys.stderr)
            # The name has the pid in it, as a killed process's compiler may still be writing.
            draft = path.with_suffix(f".{os.getpid()}.draft")
            _compile(draft)
            draft.replace(path)
    return path
