"""A throwaway copy of this machine's root, to install the .deb on."""

import contextlib
import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import BUILD

PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

# With a /run and a network of its own, nothing in it can reach this machine's services.
MOUNTS = """
mount -t tmpfs none "$0" && cd "$0" && mkdir upper work root &&
mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work none root &&
mount -t tmpfs -o mode=755 none root/run && mount -t proc none root/proc &&
mount --rbind /dev root/dev && echo ready && exec cat
"""


def run(*command, status=0, timeout=300, **options):
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == status, f"{command}:\n{done.stdout}{done.stderr}"
    return done


def need(*programs):
    for program in programs:
        if not shutil.which(program, path=f"{os.environ['PATH']}:{PATH}"):
            pytest.skip(f"{program} is not installed")


def build_deb(tmp_path_factory):
    """Once for all the tests."""
    need("cpack", "dpkg-shlibdeps", "file", "lowdown")
    return _pack(tmp_path_factory.getbasetemp() / "deb")


@functools.cache
def _pack(folder):
    # The strictest umask, which must not show in the package.
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder, umask=0o077)
    (deb,) = folder.glob("*.deb")
    return deb


class System:
    """`system / "etc/passwd"` is a path by which this process reaches a file in it."""

    def __init__(self, pid, root):
        self.root = root
        self.enter = ["nsenter", f"--target={pid}", "--mount", "--net"]
        self._seen_from_outside = Path(f"/proc/{pid}/root{root}")

    def __truediv__(self, path):
        return self._seen_from_outside / str(path).lstrip("/")

    def run(self, *command, **options):
        env = {"PATH": f"{PATH}:{os.environ['PATH']}", "LC_ALL": "C"}
        return run(*self.enter, "chroot", self.root, *command, env=env, **options)

    def dpkg(self, *words):
        # Other packages' triggers, such as man-db's, are slow.
        return self.run("dpkg", "--no-triggers", *words)

    def install(self, deb):
        shutil.copy(deb, self / "run/ovd.deb")
        return self.dpkg("--install", "/run/ovd.deb")


@contextlib.contextmanager
def throwaway_system(folder):
    need("dpkg", "adduser", "nsenter", "unshare")
    if os.geteuid():
        pytest.skip("only root can install a package")
    command = ["unshare", "--mount", "--net", "sh", "-c", MOUNTS, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("cannot mount an overlay here")
        system = System(holder.pid, folder / "root")
        if (system / "etc/ovd").exists():
            pytest.skip("ovd is installed on this machine")
        yield system
