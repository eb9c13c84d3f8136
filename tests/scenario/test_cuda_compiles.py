"""What NVRTC can show without a GPU."""

import pytest

from harness import FAULTY, built_with_cuda

pytestmark = pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")


def assert_no_local_memory(ovctl, override, arch, *keys):
    report = ovctl.json("override", "check", override, "--arch", arch, *keys)
    assert {shape["result"] for shape in report["shapes"]} == {"compiled"}
    assert report["ok"]
    assert report["kernels"]
    for kernel in report["kernels"]:
        assert kernel["registers"] > 0
        assert (kernel["stack_bytes"], kernel["spill_bytes"]) == (0, 0), kernel["shape"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_rms_norm_uses_no_local_memory(ovctl, arch):
    assert_no_local_memory(ovctl, "rms_norm.cuda", arch)


# Each variant takes seconds. So sm_90 gets the sample shapes, and every other architecture one
# shape of its own, with the largest tiles, which are shortest of registers.
@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        ("sm_90", ""),
        ("sm_80", "form=k m=4096 n=4096 a_layout=column accumulate=yes"),
        ("sm_87", "form=n m=4096 n=16384 dtype=f16"),
        ("sm_89", "form=m m=16384 n=4096 align=2"),
        ("sm_100", "form=masked m=4096 n=4096 b_layout=column"),
        ("sm_120", "form=k m=4096 n=4096 b_layout=column"),
    ],
)
def test_grouped_gemm_uses_no_local_memory(ovctl, arch, keys):
    assert_no_local_memory(ovctl, "grouped_gemm.portable", arch, *keys.split())


@pytest.mark.parametrize("folder", sorted(FAULTY.glob("*.cuda")), ids=lambda folder: folder.name)
def test_faulty_override_compiles_on_a_sound_shape(ovctl, folder):
    is_gemm = "op: grouped_gemm" in (folder / "override.yaml").read_text()
    keys = ("accumulate=yes",) if is_gemm else ("m=2", "n=64", "dtype=f32")
    assert ovctl.json("override", "check", folder, "--arch", "sm_90", *keys)["ok"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "keys", ["n=24 layout=sliced", "n=192", "n=2880 weight=f32", "n=16000 dtype=f16", "n=32760"]
)
def test_rows_that_end_within_a_team_use_no_local_memory(ovctl, arch, keys):
    report = ovctl.json("override", "check", "rms_norm.cuda", "--arch", arch, *keys.split())
    assert [kernel["stack_bytes"] for kernel in report["kernels"]] == [0]
