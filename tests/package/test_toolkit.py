"""Configuring with a CUDA toolkit that is too old."""

import shutil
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

    def configure(version, *options, status=0):
        wrapper = tmp_path / "nvcc"
        wrapper.write_text(f'#!/bin/sh\n"{nvcc}" "$@" | sed "s/, V[0-9.]*/, V{version}/"\n')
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
