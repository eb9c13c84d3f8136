"""Triton kernels with the usual bugs are denied, and their right twins are leased."""

import functools

import pytest
import torch

import ovd.torch
from ovd.torch import _native

triton = pytest.importorskip("triton")

import flawed_triton as kernels  # noqa: E402

BF16, F32 = torch.bfloat16, torch.float32
# The kernel, its reference, the input, and the reasons for which the flaw may be denied.
BUGS = {
    # Just over 2^31 elements.
    "wrapping_offset": (kernels.plain_double, (1 << 19, 4100), BF16, {"launch_fault"}),
    "missing_mask": (kernels.plain_double, (100, 1000), BF16, {"stray_write"}),
    "race": (kernels.plain_sum, (3000, 256), F32, {"nondeterministic", "wrong_result"}),
    "endless_loop": (kernels.plain_double, (100, 1024), BF16, {"launch_timeout"}),
    "wrong_gradient": (kernels.plain_silu, (100, 1024), BF16, {"wrong_result"}),
}


@pytest.fixture
def shared_options():
    return {"first_call": "reference", "allow_slower": True, "launch_timeout": "1s"}


def step(function, x):
    y = function(x)
    return (y, *torch.autograd.grad(y.sum(), x)) if x.requires_grad else (y,)


@pytest.mark.gpu
@pytest.mark.parametrize("flawed", [False, True], ids=["right", "flawed"])
@pytest.mark.parametrize("bug", BUGS)
def test_only_the_flawed_kernel_is_denied(shared_daemon, bug, flawed):
    if _native.require().socket != bytes(shared_daemon.socket):
        ovd.torch.connect(shared_daemon.socket)
    reference, sizes, dtype, reasons = BUGS[bug]
    if bug == "wrapping_offset" and torch.cuda.mem_get_info()[0] < 48 << 30:
        pytest.skip("needs 48 GiB of free GPU memory")
    name = f"{bug}.{flawed}"
    kernel = functools.partial(getattr(kernels, bug), flawed=flawed)
    guarded = ovd.torch.guard(kernel, reference, name=name)
    x = torch.randn(sizes, dtype=dtype, device="cuda", requires_grad=bug == "wrong_gradient")

    def check(x):
        for got, expected in zip(step(guarded, x), step(reference, x), strict=True):
            assert torch.equal(got, expected) or torch.allclose(got, expected, 0.02, 0.01)

    check(x)
    assert ovd.torch.warm()
    ovd.torch.stats(reset=True)
    check(x)
    leased = ovd.torch.stats()[name]["leased"]
    denials = [denial for denial in shared_daemon.connect().denials() if denial.op == name]
    del x
    torch.cuda.empty_cache()
    assert leased == (not flawed), denials
    assert len(denials) == flawed
    assert all(denial.reason in reasons for denial in denials), denials


@pytest.mark.parametrize("flawed", [False, True], ids=["right", "flawed"])
def test_the_kernels_build(flawed, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    rows = {"columns": "i32", "BLOCK": 1024}
    doubles = {"x": "*bf16", "y": "*bf16", **rows}
    silu = {"x": "*bf16", "dy": "*bf16", "out": "*bf16", "count": "i32", "BLOCK": 1024}
    for kernel, given in (
        (kernels.double_rows, doubles | {"WRAPS": flawed, "UNMASKED": flawed}),
        (kernels.add_rows, {"x": "*fp32", "sums": "*fp32", **rows, "FLAWED": flawed}),
        (kernels.spin, {"y": "*i64", "FLAWED": flawed}),
        (kernels.silu_pass, silu | {"BACKWARD": True, "FLAWED": flawed}),
    ):
        constants = {name: value for name, value in given.items() if not isinstance(value, str)}
        signature = given | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, constants)
        built = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32))
        assert built.asm["cubin"]
        if kernel is kernels.spin:
            assert built.asm["ptx"].count("%globaltimer") >= 2
