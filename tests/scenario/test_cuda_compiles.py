"""What NVRTC can show without a GPU."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import FAULTY, ROOT, built_with_cuda, hopper
from harness.grouped_gemm import HOPPER
from harness.retarget import retargeted
from harness.variants import assert_no_local_memory

pytestmark = pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_rms_norm_uses_no_local_memory(ovctl, arch):
    assert_no_local_memory(ovctl, "rms_norm.cuda", arch)


# Each variant takes seconds. So sm_90 gets the sample shapes, and each architecture a shape or
# two of its own, of the kinds that are shortest of registers: the largest tiles, and block scaling.
@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        ("sm_90", ""),
        ("sm_80", "form=k m=4096 n=4096 a_layout=column accumulate=yes"),
        ("sm_87", "form=n m=4096 n=16384 dtype=f16"),
        ("sm_89", "form=m m=16384 n=4096 align=2"),
        ("sm_100", "form=masked m=4096 n=4096 b_layout=column"),
        ("sm_120", "form=k m=4096 n=4096 b_layout=column"),
        ("sm_80", "dtype=e4m3 form=k m=4096 n=4096 a_layout=column b_layout=column out_dtype=f32"),
        ("sm_86", "dtype=e4m3 form=k m=4096 n=4096 b_layout=column scaling=row"),
        ("sm_89", "dtype=e4m3 form=m m=16384 n=4099 a_layout=column accumulate=yes"),
        ("sm_90", "dtype=e4m3 form=masked m=4096 n=4096 b_layout=column"),
        ("sm_100", "dtype=e4m3 form=k m=64 n=128 k=4099"),
        ("sm_120", "dtype=e4m3 form=k m=4096 n=4096 align=1"),
    ],
)
def test_grouped_gemm_uses_no_local_memory(ovctl, arch, keys):
    assert_no_local_memory(ovctl, "grouped_gemm.portable", arch, *keys.split())


# Between them these take each branch of the kernel. An f32 out is shortest of registers.
@pytest.mark.parametrize(
    ("keys", "tma_stores", "cluster"),
    [
        ("form=m b_layout=column", 1, 2),
        ("form=m a_layout=column dtype=f16 n=128", 0, 1),
        ("form=masked out_dtype=f32 n=128", 1, 1),
        ("form=n out_dtype=f32", 0, 2),
        ("form=k a_layout=column accumulate=yes", 1, 2),
        ("form=batched accumulate=yes out_layout=strided", 0, 2),
        ("dtype=e4m3 b_layout=column form=m", 1, 2),
        ("dtype=e4m3 b_layout=column form=masked out_dtype=f32 n=128", 1, 1),
        ("dtype=e4m3 b_layout=column form=n", 0, 2),
        ("dtype=e4m3 b_layout=column form=k accumulate=yes", 1, 2),
        ("dtype=e4m3 b_layout=column form=k scaling=row out_dtype=f32", 1, 2),
        ("dtype=e4m3 b_layout=column form=k accumulate=yes out_layout=strided", 0, 2),
    ],
)
def test_hopper_uses_no_local_memory(ovctl, keys, tma_stores, cluster):
    (shape,) = assert_no_local_memory(ovctl, HOPPER, "sm_90", *keys.split())["shapes"]
    assert {f"TMA_STORE={tma_stores}", f"CLUSTER={cluster}"} <= set(shape["defines"])


def test_hopper_plans_for_fewer_multiprocessors_than_a_cluster_has_blocks(ovctl, tmp_path):
    folder = retargeted(HOPPER, tmp_path, "cuda", "90, 1, 227 << 10")
    assert_no_local_memory(ovctl, folder, "sm_90", "n=512")


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_hopper_declines_other_gpus(ovctl, arch):
    report = ovctl.json("override", "check", HOPPER, "--arch", arch, "form=m", status=1)
    (shape,) = report["shapes"]
    assert shape["result"] == "unsupported"
    assert hopper.NOT_SM_90 in shape["detail"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("op", ["rms_norm", "rms_norm_backward", "grouped_gemm", "prenorm_gemm"])
def test_starter_uses_no_local_memory(ovctl, op, arch):
    ovctl("override", "new", "mine", op, "--backend", "cuda")
    assert_no_local_memory(ovctl, "mine", arch, declines="e4m3")


@pytest.mark.parametrize(
    ("name", "figure", "cause"),
    [("local_array", "stack_bytes", "indexed at run time"), ("spill", "spill_bytes", "pressure")],
)
def test_local_memory_fails_a_check_unless_the_policy_allows_it(ovctl, name, figure, cause):
    check = ("override", "check", FAULTY / f"{name}.cuda", "--arch", "sm_90", "dtype=f32")
    report = ovctl.json(*check, status=1)
    assert report["shapes"][0]["result"] == "local_memory"
    assert cause in report["shapes"][0]["detail"]
    assert report["kernels"][0][figure] > 0
    (ovctl.cwd / "policy.yaml").write_text("version: 1\ndefaults: {max_local_bytes: 64KiB}\n")
    assert ovctl.json(*check, "--policy", "policy.yaml")["ok"]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_a_prebuilt_override_is_checked_for_the_architecture(ovctl):
    folder = Path(ovctl.json("override", "new", "mine", "rms_norm", "--backend", "cuda")["path"])
    defines = ["-DDTYPE=3", "-DWEIGHT=3", "-DOUT_DTYPE=3", "-DROUND=0", "-DBIAS=0", "-DRESIDUAL=0"]
    flags = ["-fatbin", "-arch=sm_80", *defines, f"-I{ROOT}/kernels/include"]
    subprocess.run(["nvcc", *flags, "kernel.cu"], cwd=folder, check=True)
    manifest = folder / "override.yaml"
    manifest.write_text(manifest.read_text().replace("source: kernel.cu", "binary: kernel.fatbin"))
    planner = folder / "planner.c"
    planner.write_text(re.sub(r"ovd_define.*", "", planner.read_text()))

    check = ("override", "check", "mine", "m=8", "--arch")
    (kernel,) = ovctl.json(*check, "sm_80")["kernels"]
    assert (kernel["name"], kernel["registers"] > 0) == ("rms_norm", True)
    (shape,) = ovctl.json(*check, "sm_90", status=1)["shapes"]
    assert (shape["result"], "sm_80" in shape["detail"]) == ("no_native_code", True)
    (ovctl.cwd / "policy.yaml").write_text("version: 1\ndefaults: {allow_ptx: true}\n")
    assert ovctl.json(*check, "sm_90", "--policy", "policy.yaml")["ok"]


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


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("keys", ["n=4096", "n=32760", "n=32760 out_dtype=f32"])
def test_rms_norms_options_use_no_local_memory(ovctl, arch, keys):
    options = ("weight_offset=yes", "round_before_weight=yes")
    assert_no_local_memory(ovctl, "rms_norm.cuda", arch, *keys.split(), *options)
