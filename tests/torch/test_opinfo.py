"""PyTorch's own samples for rms_norm, with the hooks on and off."""

import pytest
import torch

import ovd.torch
from harness import both_backends
from harness.shim import counts

# Gradients are sums that cancel, so each element gets an absolute allowance too.
LOOSE = {
    torch.float32: {"rtol": 1e-4, "atol": 1e-4},
    torch.float16: {"rtol": 2e-3, "atol": 2e-3},
    torch.bfloat16: {"rtol": 2e-2, "atol": 2e-2},
}


@pytest.fixture(scope="module")
def info():
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return next(op for op in op_db if op.name == "nn.functional.rms_norm")


def results(info, sample):
    inputs = [t for t in (sample.input, *sample.args) if isinstance(t, torch.Tensor)]
    y = info(sample.input, *sample.args, **sample.kwargs)
    torch.manual_seed(1)
    return [y, *torch.autograd.grad(y, inputs, torch.randn_like(y))]


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_samples(hooked, info, device, dtype):
    samples = list(info.sample_inputs(device, dtype, requires_grad=True))
    ovd.torch.disable()
    stock = [results(info, sample) for sample in samples]
    ovd.torch.enable()
    assert samples
    for sample, expected in zip(samples, stock, strict=True):
        for got, wanted in zip(results(info, sample), expected, strict=True):
            assert got.dtype == wanted.dtype
            torch.testing.assert_close(got, wanted, **LOOSE[dtype])
        assert counts() == (
            {"leased": 1} if sample.input.numel() else {"stock": 1, "unsupported": 1}
        )


@both_backends
def test_errors(hooked, info, device):
    cases = list(info.error_inputs(device))
    assert cases
    for case in cases:
        sample = case.sample_input
        with pytest.raises(case.error_type, match=case.error_regex):
            info(sample.input, *sample.args, **sample.kwargs)
