"""printf and assert in a kernel that is being debugged."""

import pytest

from harness import FAULTY, both_backends, built_with_cuda
from harness.authoring import SHAPE, allow_slower, compile_only, starter
from harness.overrides import flat_copy

needs_cuda = pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")

SUM = " sum = 0;"


def debugged(ovctl, backend, statement):
    once = "if (!threadIdx.x && !blockIdx.x) " if backend == "cuda" else ""
    folder = starter(ovctl, (SUM, f"{SUM} {once}{statement};"), backend=backend)
    (kernel,) = folder.glob("kernel.*")
    kernel.write_text("#include <assert.h>\n#include <stdio.h>\n" + kernel.read_text())
    return folder


@needs_cuda
def test_printfs_arguments_do_not_count_as_local_memory(ovctl):
    printing = f'{SUM} printf("%lld %g\\n", n, eps); assert(n > 0);'
    shape = compile_only(ovctl, starter(ovctl, (SUM, printing)))
    assert shape["result"] == "compiled"
    assert shape["kernels"][0]["stack_bytes"] > 0


@needs_cuda
def test_printf_does_not_excuse_a_local_array(ovctl):
    folder = flat_copy(FAULTY / "local_array.cuda", ovctl.cwd / "mine")
    with open(folder / "kernel.cu", "a") as kernel:
        kernel.write('extern "C" __global__ void say(int n) { printf("%d", n); }\n')
    check = ("override", "check", folder, "--arch", "sm_90", "n=4096", "dtype=f32")
    assert "an array indexed at run time" in ovctl(*check, status=1).stderr


@both_backends
def test_a_check_shows_what_is_printed(ovctl, backend):
    folder = debugged(ovctl, backend, 'printf("n is %d;", (int)n)')
    done = ovctl("--json", "override", "check", folder, *SHAPE, *allow_slower(ovctl))
    assert "n is 64;" in done.stderr
    assert "n is 64;" not in done.stdout


@both_backends
def test_a_check_shows_a_failed_assertion(ovctl, backend):
    done = ovctl("override", "check", debugged(ovctl, backend, "assert(n < 64)"), *SHAPE, status=1)
    assert "n < 64" in done.stderr
    assert "launch_fault" in done.stderr


def test_printf_is_named_if_it_makes_a_kernel_slow(ovctl):
    folder = debugged(ovctl, "host", 'for (int i = 0; i < 200; i++) printf("%d ", i)')
    done = ovctl("override", "check", folder, "m=1", "n=8", status=1)
    assert "failed with slower" in done.stderr
    assert "it calls printf" in done.stderr
