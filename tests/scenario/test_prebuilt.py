"""Overrides that ship a cubin or a fatbin. Each binary is built here, with nvcc."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import FAULTY, ROOT, built_with_cuda
from harness.rms_norm import RmsNorm
from harness.wire import verdict

pytestmark = pytest.mark.skipif(
    not built_with_cuda() or not shutil.which("nvcc"), reason="built without CUDA, or no nvcc"
)

SIZES = (4, 4096)
MANIFEST = "version: 1\nname: built\nop: rms_norm\nbackend: cuda\nbinary: kernel.bin\n"
PLANNER = """\
#include "plan.h"

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    plan_rows(problem, "rms_norm", plan);
    plan->define_count = 0;
    if (ovd_columns(&ovd_operand(problem, "x")->layout) != 4096)
        ovd_decline(plan, "it was built for n=4096");
}
"""


@functools.cache
def nvcc(flags, source="shared/sound/kernel.c"):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "kernel"
        common = ["-x", "cu", "-DN=4096", "-o", output]
        common += [f"-I{ROOT}/kernels/include", f"-I{FAULTY}/shared/sound"]
        subprocess.run(["nvcc", *common, *flags.split(), FAULTY / source], check=True)
        return output.read_bytes()


def cubin(arch, source="shared/sound/kernel.c"):
    return nvcc(f"--cubin -arch={arch}", source)


def fatbin(codes, flags=""):
    """`codes` are like "sm_80 compute_90"."""
    targets = [f"-gencode=arch=compute_{c.split('_')[1]},code={c}" for c in codes.split()]
    return nvcc(" ".join(["--fatbin", flags, *targets]))


@pytest.fixture
def install(tmp_path):
    def write(binary, manifest=MANIFEST):
        folder = tmp_path / "built"
        folder.mkdir(exist_ok=True)
        shutil.copy(FAULTY / "shared/sound/plan.h", folder)
        (folder / "planner.c").write_text(PLANNER)
        (folder / "override.yaml").write_text(manifest)
        (folder / "kernel.bin").write_bytes(binary)
        return folder

    return write


def check(ovctl, folder, arch, *flags):
    keys = ("n=4096", "dtype=f32")
    report = ovctl.json("override", "check", folder, "--arch", arch, *flags, *keys, status=None)
    (shape,) = report["shapes"]
    assert report["ok"] == (shape["result"] == "compiled")
    return shape["result"], shape["detail"]


@pytest.mark.parametrize(
    ("built", "arch"), [("sm_80", "sm_80"), ("sm_80", "sm_89"), ("sm_90a", "sm_90")]
)
def test_cubin_fits_its_major_version(ovctl, install, built, arch):
    assert check(ovctl, install(cubin(built)), arch)[0] == "compiled"


@pytest.mark.parametrize(
    ("built", "arch"), [("sm_86", "sm_80"), ("sm_80", "sm_90"), ("sm_90a", "sm_100")]
)
def test_cubin_for_another_gpu(ovctl, install, built, arch):
    detail = f"kernel.bin has no machine code for {arch}: it holds {built}"
    assert check(ovctl, install(cubin(built)), arch) == ("no_native_code", detail)


@pytest.mark.parametrize(
    "flags", ["", "-Xfatbin=-compress-all", "-Xfatbin=-compress-all --compress-mode=speed"]
)
def test_fatbin(ovctl, install, flags):
    if "mode" in flags and b"--compress-mode" not in subprocess.check_output(["nvcc", "--help"]):
        pytest.skip("this nvcc has one way to compress")
    folder = install(fatbin("sm_80 sm_90a compute_90a", flags))
    assert check(ovctl, folder, "sm_86")[0] == "compiled"
    assert check(ovctl, folder, "sm_90")[0] == "compiled"
    result, detail = check(ovctl, folder, "sm_100")
    assert result == "no_native_code"
    assert detail.endswith("it holds sm_80, sm_90a, PTX for compute_90a")


def test_ptx_is_compiled_only_if_allowed(ovctl, install, tmp_path):
    folder = install(fatbin("sm_80 compute_80"))
    result, detail = check(ovctl, folder, "sm_90")
    assert result == "no_native_code"
    assert "it holds sm_80, PTX for compute_80; allow_ptx" in detail

    (tmp_path / "policy.yaml").write_text("version: 1\ndefaults: {allow_ptx: true}\n")
    assert check(ovctl, folder, "sm_90", "--policy", "policy.yaml")[0] == "compiled"


def test_ptx_is_compiled_under_the_deadline(ovctl, install, tmp_path):
    policy = "version: 1\ndefaults: {allow_ptx: true, compile_timeout: 1ms}\n"
    (tmp_path / "policy.yaml").write_text(policy)
    folder = install(fatbin("sm_80 compute_80"))
    assert check(ovctl, folder, "sm_90", "--policy", "policy.yaml")[0] == "compile_timeout"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("local_array.cuda/kernel.cu", "256 bytes and no spills"),
        ("spill.cuda/kernel.cu", "spills: register pressure"),
    ],
)
def test_local_memory_is_read_from_the_cubin(ovctl, install, source, cause):
    result, detail = check(ovctl, install(cubin("sm_90", source)), "sm_90")
    assert result == "local_memory"
    if "no record" in detail and b"release 12" in subprocess.check_output(["nvcc", "--version"]):
        pytest.skip("this nvcc does not mark spills")
    assert cause in detail


def test_plan_with_definitions(ovctl, install):
    folder = install(cubin("sm_90"))
    shutil.copy(FAULTY / "shared/sound/planner.c", folder / "planner.c")
    result, detail = check(ovctl, folder, "sm_90")
    assert result == "compile_error"
    assert "kernel.bin is prebuilt, so the plan's -DN=4096 can have no effect" in detail


def test_damage_inside_compressed_code(ovctl, install):
    binary = fatbin("sm_90", "-Xfatbin=-compress-all")
    half = len(binary) // 2
    folder = install(binary[:half].ljust(len(binary), b"\xff"))
    assert check(ovctl, folder, "sm_90") == ("compile_error", "kernel.bin is damaged")


BAD_FILES = {
    "empty": (lambda: b"", "is not code for a GPU"),
    "ptx": (lambda: nvcc("--ptx -arch=sm_90"), "is not code for a GPU"),
    "host_program": (lambda: Path("/bin/sh").read_bytes()[:4096], "is not code for a GPU"),
    "cubin_header": (lambda: cubin("sm_90")[:20], "is cut short"),
    "cubin_end": (lambda: cubin("sm_90")[:-1], "is cut short"),
    "fatbin_header": (lambda: fatbin("sm_80 compute_80")[:10], "is cut short"),
    "fatbin_end": (lambda: fatbin("sm_80 compute_80")[:-1], "is cut short"),
    "relocatable": (lambda: nvcc("--cubin -rdc=true -arch=sm_90"), "has not been linked"),
}


@pytest.mark.parametrize(("make", "complaint"), BAD_FILES.values(), ids=BAD_FILES)
def test_bad_file_is_a_manifest_error(ovctl, install, make, complaint):
    message = ovctl("override", "check", install(make()), "--arch", "sm_90", status=1).stderr
    assert f"override.yaml:5:9: binary: 'kernel.bin' {complaint}" in message


def test_binary_given_as_source(ovctl, install):
    folder = install(cubin("sm_90"), MANIFEST.replace("binary", "source"))
    message = ovctl("override", "check", folder, "--arch", "sm_90", status=1).stderr
    assert "a cubin or a fatbin goes under 'binary'" in message


@pytest.fixture
def gpu_arch(daemon):
    return daemon.connect().status().devices[0].arch


def serve(start_daemon, folder):
    return start_daemon(args=["--overrides", folder], use="built", allow_slower=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cubin", "compressed_fatbin"])
def test_serves(start_daemon, install, gpu_arch, kind):
    binary = cubin(gpu_arch) if kind == "cubin" else fatbin(gpu_arch, "-Xfatbin=-compress-all")
    client = serve(start_daemon, install(binary)).connect()
    assert verdict(RmsNorm(client, SIZES).run(wait=True)) == ("built", "")


@pytest.mark.gpu
def test_ptx_serves_only_while_it_is_allowed(start_daemon, install):
    daemon = serve(start_daemon, install(fatbin("compute_80")))
    client = daemon.connect()
    call = RmsNorm(client, SIZES)
    assert verdict(call.run(wait=True)) == ("reference", "no_native_code")
    assert client.counters()["compiles"] == 0
    (denial,) = client.denials()
    assert "it holds PTX for compute_80" in denial.detail

    daemon.change(allow_ptx=True)
    assert verdict(call.run(wait=True)) == ("built", "")
    daemon.change(allow_ptx=False)
    assert verdict(call.run(wait=True)) == ("reference", "no_native_code")
