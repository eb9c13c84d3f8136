"""Builds the package from a copy of the checkout, and installs it into empty environments."""

import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import system

from harness import ROOT, built_with_cuda

# pip's build isolation needs the network, so builds use this environment's back end.
OFFLINE = ("--no-index", "--no-build-isolation", "--no-cache-dir")
QUICK_BUILD = "-DOVD_CUDA=OFF -DOVD_SHIM=OFF -DCMAKE_C_FLAGS_RELWITHDEBINFO=-O0"
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))


def run(*command, status=0, cwd="/", **env):
    return system.run(*command, status=status, cwd=cwd, env={**os.environ, **env}, timeout=900)


class Environment:
    """A virtual environment that has nothing in it, not even pip."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.bin = folder / "bin"
        self.site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        self.package = self.site_packages / "ovd"

    def install(self, what, **options):
        pip = (self.bin / "python", "-m", "pip", "install", "--ignore-installed", *OFFLINE)
        return run(*pip, what, PYTHONPATH=SITE_PACKAGES, CMAKE_ARGS=QUICK_BUILD, **options)

    def run(self, program, *args, **options):
        return run(self.bin / program, *args, PYTHONPATH="", **options)


def copy_checkout(folder):
    """Gives a repository with one commit, which has the files as they are now."""
    pytest.importorskip("scikit_build_core")
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    author = ("-c", "user.name=ovd", "-c", "user.email=ovd@example.invalid")
    for words in (["init"], ["add", "--all"], [*author, "commit", "--message=all"]):
        run("git", *words, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path / "checkout")


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """A folder with an sdist and the wheel that is built from it. Their checkout is gone."""
    # Not plain "build", which the folder of that name would answer to.
    pytest.importorskip("build.env")
    checkout = copy_checkout(tmp_path_factory.mktemp("checkout"))
    folder = tmp_path_factory.mktemp("dist")
    cuda = "-DOVD_CUDA_ARCHS=90" if built_with_cuda() else "-DOVD_CUDA=OFF"
    build = (sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check")
    run(*build, "--outdir", folder, checkout, CMAKE_ARGS=cuda)
    shutil.rmtree(checkout)
    return folder


@pytest.fixture(scope="session")
def wheel(dist):
    (found,) = dist.glob("*.whl")
    return found


@pytest.fixture
def installed(environment, wheel):
    environment.install(wheel)
    return environment
