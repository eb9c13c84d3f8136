"""A CUDA kernel whose parameters do not match its plan is refused before any launch."""

import re
import shutil
import subprocess

import pytest

from harness import ROOT, built_with_cuda
from harness.authoring import SHAPE, compile_only, edit, starter
from harness.rms_norm import RmsNorm
from harness.wire import verdict

pytestmark = pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")

LAST = "Pack<DTYPE> *residual_out)"
SWAPPED = ("float *rstd, long long n,", "long long n, float *__restrict__ rstd,")
INT_EPS = ("float eps,", "int eps,")


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        (
            ("long long n,", "int n,"),
            "parameter 5 (n) of kernel rms_norm is an integer of 4 bytes, but the plan passes the "
            "integer 64, which needs a long long (8 bytes)",
        ),
        (("float eps,", "double eps /* (a, b) */,"), "8 (eps) of kernel rms_norm is a floating"),
        (INT_EPS, "an integer of 4 bytes, but the plan passes the scalar eps, which needs a float"),
        (
            SWAPPED,
            "(n) of kernel rms_norm is an integer of 8 bytes, but the plan passes the tensor rstd",
        ),
        (
            (LAST, "Pack<DTYPE> *residual_out, long long rows)"),
            "13 (rows) of kernel rms_norm is an integer of 8 bytes, but the plan passes nothing",
        ),
    ],
    ids=["int", "double", "int-scalar", "swapped", "too-many"],
)
def test_a_wrong_parameter_is_named(ovctl, change, detail):
    shape = compile_only(ovctl, starter(ovctl, change))
    assert shape["result"] == "planner_fault"
    assert detail in shape["detail"]


def test_too_few_parameters_and_a_pointer_for_a_layout(ovctl):
    folder = starter(ovctl)
    last = "ovd_pass_tensor(launch, residual_out);"
    edit(folder / "planner.c", (last, f"{last} ovd_pass_layout(launch, x);"))
    assert compile_only(ovctl, folder)["detail"] == (
        "parameter 13 of kernel rms_norm is missing, but the plan passes the layout of x, which "
        "needs an ovd_layout by value (136 bytes); the kernel takes 12 and the plan passes 13"
    )
    edit(folder / "kernel.cu", (LAST, "Pack<DTYPE> *residual_out, const ovd_layout *layout)"))
    assert "13 (layout) of kernel rms_norm is a pointer" in compile_only(ovctl, folder)["detail"]


def test_equivalent_types_are_accepted(ovctl):
    folder = starter(
        ovctl,
        ("constexpr int PACK", "struct Rows { float *at; };\nconstexpr int PACK"),
        ("long long n,", "size_t n,"),
        (LAST, "Pack<DTYPE> *residual_out, Rows, float *scratch)"),
    )
    last = "ovd_pass_tensor(launch, residual_out);"
    more = "ovd_pass_tensor(launch, rstd); ovd_pass_integer(launch, 0);"
    edit(folder / "planner.c", (last, last + more))
    assert compile_only(ovctl, folder)["result"] == "compiled"


def test_a_later_launch_whose_parameters_are_a_macro(ovctl):
    ovctl("override", "new", "mine", "rms_norm_backward", "--backend", "cuda")
    edit(ovctl.cwd / "mine/kernel.cu", ("add_bands(PARAMETERS)", "add_bands(PARAMETERS, bool all)"))
    assert "(all) of kernel add_bands is an integer" in compile_only(ovctl, "mine")["detail"]


def test_a_kernel_in_a_namespace(ovctl):
    folder = starter(ovctl, ('extern "C"', 'namespace mine {\nextern "C"'), INT_EPS)
    with open(folder / "kernel.cu", "a") as kernel:
        kernel.write("}\n")
    assert "8 (eps) of kernel rms_norm is an integer" in compile_only(ovctl, folder)["detail"]


def test_a_kernel_that_is_not_extern_c(ovctl):
    shape = compile_only(ovctl, starter(ovctl, ('extern "C" ', "")))
    assert shape["result"] == "launch_fault"
    assert 'launches rms_norm, but the code has no extern "C"' in shape["detail"]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
@pytest.mark.parametrize(
    ("kind", "change", "detail"),
    [
        ("-cubin", ("long long n,", "int n,"), "parameter 5 of kernel rms_norm has 4 bytes"),
        ("-fatbin", SWAPPED, "parameter 5 of kernel rms_norm is a pointer of 8 bytes"),
    ],
    ids=["cubin", "fatbin"],
)
def test_a_prebuilt_kernel(ovctl, kind, change, detail):
    folder = starter(ovctl, change)
    defines = ["-DDTYPE=3", "-DWEIGHT=3", "-DOUT_DTYPE=3", "-DROUND=0", "-DBIAS=0", "-DRESIDUAL=0"]
    flags = [kind, "-arch=sm_90", *defines, f"-I{ROOT}/kernels/include", "-o", "kernel.bin"]
    subprocess.run(["nvcc", *flags, "kernel.cu"], cwd=folder, check=True)
    edit(folder / "override.yaml", ("source: kernel.cu", "binary: kernel.bin"))
    planner = folder / "planner.c"
    planner.write_text(re.sub(r"ovd_define.*", "", planner.read_text()))
    assert detail in compile_only(ovctl, folder)["detail"]


def wrong_for_three_rows(ovctl):
    folder = starter(ovctl)
    last = "ovd_pass_tensor(launch, residual_out);"
    edit(folder / "planner.c", (last, f"{last} if (rows == 3) ovd_pass_integer(launch, 7);"))
    return folder


def test_each_plan_of_a_variant_is_checked(ovctl):
    check = ("override", "check", wrong_for_three_rows(ovctl), "--arch", "sm_90", "m=4,3", "n=64")
    shapes = ovctl.json(*check, status=1)["shapes"]
    assert [shape["result"] for shape in shapes] == ["compiled", "planner_fault"]


@pytest.mark.gpu
def test_a_trial_checks_the_plans_of_its_other_token_counts(ovctl):
    check = ("override", "check", wrong_for_three_rows(ovctl), *SHAPE)
    (shape,) = ovctl.json(*check, status=1)["shapes"]
    assert shape["result"] == "planner_fault"
    assert "m=3" in shape["detail"]
    assert "parameter 13" in shape["detail"]


@pytest.mark.gpu
def test_the_daemon_denies_it_with_no_trial(ovctl, make_daemon):
    daemon = make_daemon(use=["mine"])
    daemon.overrides.append(starter(ovctl, ("long long n,", "int n,")))
    client = daemon.start().connect()
    assert verdict(RmsNorm(client, (4, 64)).run(wait=True)) == ("reference", "planner_fault")
    assert client.counters()["trials"] == 0
    (denial,) = client.denials()
    assert "parameter 5 (n)" in denial.detail
