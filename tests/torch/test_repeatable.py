"""Leased kernels give the same bits every time, alone and beside another stream's blocks."""

import pytest
import torch

import ovd.torch
from harness.shim import assert_prenorm_near, served_by
from harness.shim_fp8 import Product

REPEATS = 100


@pytest.fixture(params=["alone", "beside_a_busy_stream"])
def disturb(request):
    """Queues work that outlasts a call on another stream, if the test is to have any."""
    if request.param == "alone":
        yield lambda: None
        return
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        square = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
        wave = torch.randn(1 << 26, device="cuda")

    def queue():
        # The sine's small blocks share SMs with ours, and the product's keep ours waiting.
        with torch.cuda.stream(stream):
            for _ in range(2):
                wave.sin_()
                torch.mm(square, square)

    yield queue
    stream.synchronize()


def repeated(run, inputs, disturb):
    """
    The results for each input, once they have come out the same REPEATS times. The inputs take
    turns, so that what a call leaves in a workspace is wrong for the next.
    """
    firsts = [run(each) for each in inputs]
    for repeat in range(1, REPEATS):
        for each, first in zip(inputs, firsts, strict=True):
            disturb()
            for got, wanted in zip(run(each), first, strict=True):
                assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8)), repeat
                # The allocator gives this memory to a later call.
                got.fill_(torch.nan)
    return firsts


def assert_all_leased(op, override):
    assert ovd.torch.stats()[op]["leased"] == 2 * REPEATS
    assert served_by(op) == {override: 2 * REPEATS}


@pytest.mark.gpu(sm=90)
@pytest.mark.parametrize("accumulate", [False, True])
def test_fp8_weight_gradient_whose_group_changes_at_every_step(serving, disturb, accumulate):
    groups, m, n = 8, 768, 2048
    ends = [128 * (g + 1) for g in range(groups)]
    products = [Product("cuda", "k", "block", m, n, ends[-1], ends) for _ in range(2)]
    start = 10 * torch.randn(groups, m, n, device="cuda") if accumulate else 0

    def run(product):
        return [product.run(out=start.clone(), accumulate=True) if accumulate else product.run()]

    for product, (out,) in zip(products, repeated(run, products, disturb), strict=True):
        product.check(out, start)
    assert_all_leased("grouped_gemm", "grouped_gemm.hopper")


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "k"), [(13, 7168), (137, 28672), (4096, 7680)])
def test_prenorm_gemm(serving, disturb, m, k):
    inputs = [
        (torch.randn(m, k, device="cuda", dtype=torch.bfloat16), torch.randn(24, k, device="cuda"))
        for _ in range(2)
    ]
    results = repeated(lambda each: ovd.torch.prenorm_gemm(*each), inputs, disturb)
    for (a, b), result in zip(inputs, results, strict=True):
        assert_prenorm_near(result, a, b)
    assert_all_leased("prenorm_gemm", "prenorm_gemm.cuda")
