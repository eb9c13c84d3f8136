"""What NVRTC can show without a GPU."""

import pytest

from harness import FAULTY, built_with_cuda

pytestmark = pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_shipped_override_uses_no_local_memory(ovctl, arch):
    report = ovctl.json("override", "check", "rms_norm.cuda", "--arch", arch)
    assert report["ok"]
    assert report["kernels"]
    for kernel in report["kernels"]:
        assert kernel["registers"] > 0
        assert (kernel["stack_bytes"], kernel["spill_bytes"]) == (0, 0)


@pytest.mark.parametrize("folder", sorted(FAULTY.glob("*.cuda")), ids=lambda folder: folder.name)
def test_faulty_override_compiles_on_a_sound_shape(ovctl, folder):
    keys = ("m=2", "n=64", "dtype=f32")
    assert ovctl.json("override", "check", folder, "--arch", "sm_90", *keys)["ok"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "keys", ["n=24 layout=sliced", "n=2880 weight=f32", "n=16000 dtype=f16", "n=32760"]
)
def test_rows_that_end_within_a_team_use_no_local_memory(ovctl, arch, keys):
    report = ovctl.json("override", "check", "rms_norm.cuda", "--arch", arch, *keys.split())
    assert [kernel["stack_bytes"] for kernel in report["kernels"]] == [0]
