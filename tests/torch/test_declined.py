"""A declined call of ovd.torch's own functions goes to aten, wherever aten has the op."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import ovd.torch
from harness import both_backends
from harness.shim import assert_near, capture, counts, exact_gemm
from harness.shim_fp8 import Product

pytestmark = pytest.mark.filterwarnings("ignore:.*no new shape")
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
STOCK, REFERENCE = ({route: 1, "no_daemon": 1} for route in ("stock", "reference"))
SHAPES = {
    "m": ((48, 32), (4, 32, 24)),
    "k": ((32, 48), (48, 24)),
    "n": ((4, 24, 32), (32, 48)),
    "batched": ((4, 16, 32), (4, 32, 24)),
}
# Offsets that aten's kernels would assert on, and what the op makes of them.
OFFSETS = {(5, 5, 18, 41): (5, 5, 18, 41), (-3, 20, 7, 900): (0, 20, 20, 48)}


def matrices(device, dtype, sizes, by_columns):
    values = torch.randn(sizes, device=device, dtype=dtype)
    return values.mT.contiguous().mT if by_columns else values


@both_backends
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("form", SHAPES)
def test_grouped_gemm_in_any_order_with_any_offsets(use, device, dtype, form):
    for orders, given in itertools.product(itertools.product([0, 1], repeat=2), OFFSETS):
        a, b = (matrices(device, dtype, *each) for each in zip(SHAPES[form], orders, strict=True))
        offs = None if form == "batched" else torch.tensor(given, dtype=torch.int32, device=device)
        exact = exact_gemm(a, b, None if offs is None else OFFSETS[given])
        # The next tensor of that size gets this memory.
        torch.full(exact.shape, torch.nan, dtype=dtype, device=device)
        out = ovd.torch.grouped_gemm(a, b, offs)
        assert counts("grouped_gemm") == STOCK
        assert out.is_contiguous()
        assert_near(out, exact)
        assert torch.equal(ovd.torch.grouped_gemm(a, b, offs, out=out.mT.clone().zero_().mT), out)
        assert counts("grouped_gemm") == STOCK


@both_backends
def test_what_aten_lacks_goes_to_the_reference(use, device):
    a, b = (matrices(device, BF16, sizes, False) for sizes in SHAPES["batched"])
    for options in (
        {"out_dtype": F32},
        {"counts": torch.full((4,), 16, dtype=torch.int32, device=device)},
        {"out": torch.zeros(4, 16, 24, device=device), "accumulate": True},
    ):
        assert_near(ovd.torch.grouped_gemm(a, b, **options), exact_gemm(a, b), BF16)
        assert counts("grouped_gemm") == REFERENCE
    ovd.torch.rms_norm(a, b[0, :, 0], weight_offset=1.0)
    assert counts() == REFERENCE


@both_backends
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_rms_norm_gives_atens_bits(use, device, dtype):
    x, residual = torch.randn(2, 3, 5, 72, device=device, dtype=dtype)
    weight = torch.randn(72, device=device, dtype=dtype)
    assert torch.equal(ovd.torch.rms_norm(x, weight), F.rms_norm(x, (72,), weight, 1e-6))
    assert counts() == STOCK
    y, h = ovd.torch.rms_norm(x, residual=residual)
    assert torch.equal(h, x + residual)
    assert torch.equal(y, F.rms_norm(h, (72,), eps=1e-6))
    assert counts() == STOCK


X, OFFS = torch.ones(4, 8), torch.tensor([4], dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ovd.torch.rms_norm(X, torch.ones(1)), r"'weight' is f32 \[1\]"),
        (lambda: ovd.torch.rms_norm(X, residual=X[:1]), "'residual'"),
        (lambda: ovd.torch.grouped_gemm(X, torch.ones(1, 4, 8), OFFS), "as many rows"),
        (lambda: ovd.torch.grouped_gemm(X, torch.ones(1, 8, 8), OFFS, out=X), "overlaps 'a'"),
    ],
)
def test_a_wrong_call_is_refused_with_no_daemon_too(use, call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.gpu(sm=90)
@pytest.mark.parametrize(("form", "route"), [("m", STOCK), ("k", REFERENCE)])
def test_fp8_with_row_scales(use, form, route):
    product = Product("cuda", form, "row", 256, 128, 256, [37, 37, 200])
    product.check(product.run())
    assert counts("grouped_gemm") == route


@pytest.mark.gpu
def test_atens_loop_is_not_captured(use):
    a, b = (matrices("cuda", F16, sizes, False) for sizes in SHAPES["m"])
    offs = torch.tensor([5, 5, 18, 41], dtype=torch.int32, device="cuda")
    graph, out = capture(lambda: ovd.torch.grouped_gemm(a, b, offs))
    graph.replay()
    assert_near(out, exact_gemm(a, b, [5, 5, 18, 41]))
    assert counts("grouped_gemm")["reference"] == 1
