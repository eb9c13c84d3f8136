"""
PTX asks for cluster scope on an mbarrier that another block signals. No GPU so far shows the lack
of it, so this reads the kernels' PTX.
"""

import re
import shutil
import subprocess

import pytest

from harness import ROOT, built_with_cuda
from harness.overrides import flat_copy, shipped_folder

pytestmark = pytest.mark.skipif(
    not (built_with_cuda() and shutil.which("nvcc")), reason="built without CUDA, or no nvcc"
)


def instructions(ovctl, override, keys):
    """The qualifiers of each mbarrier and fence instruction of a variant, in order."""
    (shape,) = ovctl.json("override", "check", override, "--arch", "sm_90", *keys.split())["shapes"]
    source = flat_copy(shipped_folder(override), ovctl.cwd / "copy") / "kernel.cu"
    flags = ["-ptx", "-arch=sm_90a", "-std=c++17", f"-I{ROOT}/kernels/include"]
    flags += [f"-D{define}" for define in shape["defines"]]
    subprocess.run(["nvcc", *flags, source], cwd=ovctl.cwd, check=True)
    ptx = (ovctl.cwd / "kernel.ptx").read_text()
    return [set(name.split(".")) for name in re.findall(r"(?<![.:\w])(?:mbarrier|fence)\.\S+", ptx)]


@pytest.mark.parametrize(
    ("override", "keys"),
    [
        ("rms_norm.cuda", "n=65536"),
        ("rms_norm_backward.cuda", "n=65536"),
        ("grouped_gemm.hopper", "form=m n=512"),
        ("grouped_gemm.hopper", "form=m n=512 dtype=e4m3 b_layout=column"),
    ],
)
def test_waits_and_remote_arrivals_have_cluster_scope(ovctl, override, keys):
    found = instructions(ovctl, override, keys)
    waits = [i for i, each in enumerate(found) if each & {"try_wait", "test_wait"}]
    assert waits
    for i in waits:
        assert "cluster" in found[i]
        assert "acquire" in found[i] or {"fence", "acquire"} <= found[i + 1]

    remote_arrivals = [each for each in found if {"arrive", "shared::cluster"} <= each]
    assert bool(remote_arrivals) == (override == "grouped_gemm.hopper")
    assert all("cluster" in each for each in remote_arrivals)
