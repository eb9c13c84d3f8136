"""Fixtures of the PyTorch suite, which uses the package in the build tree."""

import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness import BUILD, PATIENCE_S

if not all(importlib.util.find_spec(name) for name in ("torch._C", "transformers", "expecttest")):
    pytest.skip("needs torch, transformers and expecttest", allow_module_level=True)

sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(BUILD / "python"), os.environ.get("PYTHONPATH")])
)
os.environ["OVD_CACHE"] = str(BUILD / "tests/cache")

import torch

import ovd.torch


@pytest.fixture
def device(backend):
    return "cuda" if backend == "cuda" else "cpu"


@pytest.fixture
def shared_options(backend):
    """Whether a small kernel beats the reference depends on the machine's load."""
    options = {"first_call": "wait", "allow_slower": True}
    if backend == "host":
        options |= {"args": ["--overrides", Path(__file__).with_name("overrides")], "run": "leased"}
    return options


@pytest.fixture
def use(tmp_path):
    """Points this process's shim at a daemon, or at none, and starts its counts again."""

    def point(daemon):
        ovd.torch.connect(daemon.socket if daemon else tmp_path / "none.sock")
        ovd.torch.stats(reset=True)
        return daemon

    torch.manual_seed(0)
    point(None)
    yield point
    ovd.torch.disable()
    point(None)


@pytest.fixture
def serving(use, shared_daemon):
    """The file's daemon, which this process uses. A first call waits for its lease."""
    return use(shared_daemon)


@pytest.fixture(params=["leased", "reference"])
def route(request, use):
    """With the file's daemon, and with none."""
    if request.param == "leased":
        request.getfixturevalue("serving")
    return request.param


@pytest.fixture
def hooked(serving):
    ovd.torch.enable()
    return serving


@pytest.fixture
def run_script(tmp_path, use):
    """Runs Python source in a process of its own, with a daemon's socket or with none."""

    def run(source, daemon=None, *args, env=None):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        socket = daemon.socket if daemon else tmp_path / "none.sock"
        return subprocess.run(
            [sys.executable, script, *map(str, args)],
            env={**os.environ, "OVD_SOCKET": str(socket), **(env or {})},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=6 * PATIENCE_S,
        )

    return run
