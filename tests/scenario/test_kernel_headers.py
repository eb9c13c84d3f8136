"""The standard and toolkit headers that a CUDA kernel may include."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import built_with_cuda
from harness.authoring import SHAPE, allow_slower, compile_only, starter

pytestmark = pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")

FIRST = '#include "number.cuh"'
STANDARD = ["assert", "float", "inttypes", "limits", "math", "stddef", "stdint", "stdio", "string"]
HEADERS = [
    *("cuda_fp8.h", "cuda_bf16.h", "cuda_fp16.h", "cuda_runtime.h", "cuda.h", "ovd_half.h"),
    *(f"{name}.h" for name in STANDARD),
    *(f"c{name}" for name in STANDARD),
]
# Each term is 1 if its conversions work, and the result of the kernel depends on all of them.
USES = """
static_assert(sizeof(std::int64_t) == 8 && int8_t(-1) < 0 && INT32_MAX == 0x7fffffff);
static_assert(1 + FLT_EPSILON > 1 && FLT_MAX < INFINITY && offsetof(float2, y) == 4);
__device__ float one(uint32_t unit)
{
    __nv_bfloat162 pair = __hadd2(__float2bfloat162_rn(unit), __float2bfloat162_rn(0));
    return __low2float(pair) * __half2float(__hmul(__float2half(unit), __float2half(1))) *
           float(__nv_fp8_e4m3(float(unit))) * ovd_round(OVD_E4M3, unit) * std::sqrt(float(unit));
}
"""


def with_headers(ovctl, headers, brackets="<>"):
    lines = [f"#include {brackets[0]}{name}{brackets[1]}\n" for name in headers]
    used = ("float scale = ", "float scale = one(gridDim.y) * ")
    return starter(ovctl, (FIRST, "".join(lines) + FIRST + USES), used)


@pytest.mark.parametrize(("step", "brackets"), [(1, "<>"), (-1, '""')])
def test_they_compile_in_any_order(ovctl, step, brackets):
    shape = compile_only(ovctl, with_headers(ovctl, HEADERS[::step], brackets))
    assert shape["result"] == "compiled", shape["evidence"]
    assert "warning" not in shape["log"]


@pytest.mark.gpu
def test_their_types_and_intrinsics_work(ovctl):
    ovctl("override", "check", with_headers(ovctl, HEADERS), *SHAPE, *allow_slower(ovctl))


def test_an_overrides_own_header_wins(ovctl):
    folder = starter(ovctl, (FIRST, f"#include <stdint.h>\n#include <cuda_fp16.h>\n{FIRST}\nMINE"))
    (folder / "stdint.h").write_text("#define MINE\n")
    assert compile_only(ovctl, folder)["result"] == "compiled"


def test_a_misspelt_header_is_the_authors_mistake(ovctl):
    shape = compile_only(ovctl, starter(ovctl, (FIRST, "#include <cuda_bf61.h>")))
    assert (shape["result"], "cuda_bf61.h" in shape["detail"]) == ("compile_error", True)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_the_headers_are_those_that_lie_beside_nvrtc(ovctl):
    toolkit = Path(shutil.which("nvcc")).resolve().parents[1]
    version = subprocess.run(["nvcc", "--version"], capture_output=True, text=True).stdout
    major, minor = re.search(r"release (\d+)\.(\d+)", version).groups()
    library = toolkit / f"lib64/libnvrtc.so.{major}"
    if not library.exists():
        pytest.skip("the toolkit has another layout")
    root = ovctl.cwd / "a root"
    (root / "cuda_nvrtc/lib").mkdir(parents=True)
    shutil.copy(library, root / "cuda_nvrtc/lib")
    ovctl.env["LD_LIBRARY_PATH"] = str(root / "cuda_nvrtc/lib")
    folder = starter(ovctl, (FIRST, f"#include <stdint.h>\n#include <cuda_fp16.h>\n{FIRST}"))

    # Headers of another version are of no use.
    headers = root / "include"
    headers.mkdir()
    (headers / "stdint.h").write_text("#error this is the host's\n")
    (headers / "cuda_fp16.h").write_text("")
    (headers / "cuda_runtime_api.h").write_text("#define CUDART_VERSION  11080\n")
    shape = compile_only(ovctl, folder)
    assert shape["result"] == "pending"
    assert f"install cuda-cudart-dev-{major}-{minor}" in shape["detail"]

    # Debian's layout, and then that of the wheels of CUDA 12.
    shutil.copy(toolkit / "include/cuda_runtime_api.h", headers)
    assert compile_only(ovctl, folder)["result"] == "compiled"
    (root / "cuda_runtime").mkdir()
    headers.rename(root / "cuda_runtime/include")
    assert compile_only(ovctl, folder)["result"] == "compiled"
    shutil.rmtree(root)
