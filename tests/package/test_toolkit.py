"""Configuring with a CUDA toolkit that will not do."""

import shutil
import sys
from pathlib import Path

import pytest
from system import need, run

from harness import ROOT, built_with_cuda


@pytest.fixture
def configure(tmp_path):
    """Configures with this machine's toolkit, whose nvcc is made to give another version."""
    nvcc = shutil.which("nvcc")
    if not (nvcc and built_with_cuda()):
        pytest.skip("built without CUDA, or no nvcc")
    need("cmake")

    def configure(version, *options, status=0, first=""):
        wrapper = tmp_path / "nvcc"
        wrapper.write_text(
            f'#!/bin/sh\n{first}\n"{nvcc}" "$@" | sed "s/, V[0-9.]*/, V{version}/"\n'
        )
        wrapper.chmod(0o755)
        options += (f"-DCUDAToolkit_NVCC_EXECUTABLE={wrapper}", "-DBUILD_TESTING=OFF")
        options += (f"-DCUDAToolkit_BIN_DIR={Path(nvcc).parent}",)
        done = run("cmake", "-S", ROOT, "-B", tmp_path / "build", *options, status=status)
        return " ".join((done.stdout + done.stderr).split())

    return configure


@pytest.mark.parametrize("version", ["11.8.89", "12.5.82"])
def test_an_old_toolkit_is_refused_with_a_way_out(configure, version):
    said = configure(version, status=1)
    assert "needs CUDA 12.6 or later" in said
    assert f"is CUDA {version}" in said
    assert "-DOVD_CUDA=OFF" in said
    assert "host back end only" in configure(version, "-DOVD_CUDA=OFF")


def test_the_oldest_supported_toolkit_is_used(configure):
    assert "CUDA 12.6.20: reference kernels" in configure("12.6.20")


AS_BY_PIP = ("-DSKBUILD=2", f"-DPython_EXECUTABLE={sys.executable}")


def test_pip_looks_for_wheels_in_place_of_an_old_toolkit(configure):
    said = configure("12.5.82", *AS_BY_PIP, status=1)
    assert "is CUDA 12.5.82, and ovd needs CUDA 12.6 or later, and NVIDIA's wheels are" in said


def test_pip_looks_for_wheels_in_place_of_a_toolkit_that_cannot_compile(configure):
    refuse = 'case "$*" in *.cu) echo "error: unsupported GNU version" >&2; exit 1; esac'
    said = configure("12.6.20", *AS_BY_PIP, status=1, first=refuse)
    assert "cannot compile (error: unsupported GNU version), and NVIDIA's wheels are" in said
