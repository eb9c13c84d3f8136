"""ovd.torch.grouped_gemm with FP8 operands."""

import pytest
import torch

import ovd.torch
from harness import both_backends
from harness.shim import FP8, assert_near, capture, counts, served_by
from harness.shim_fp8 import Product

pytestmark = pytest.mark.filterwarnings("ignore:.*no new shape")
BF16, F32 = torch.bfloat16, torch.float32

# The form, the scaling, m, n, k and the offsets. Each has an empty group, and a rest in no group.
CASES = {
    "m-row": ("m", "row", 70, 136, 272, [5, 5, 67]),
    "m-block": ("m", "block", 70, 136, 272, [5, 5, 67]),
    "k-row": ("k", "row", 70, 136, 272, [21, 21, 250]),
    "k-block": ("k", "block", 70, 136, 512, [128, 128, 384]),
    "n-row": ("n", "row", 70, 136, 272, [9, 9, 130]),
    "batched-row": ("batched", "row", 70, 136, 272),
    "batched-block": ("batched", "block", 70, 136, 272),
}


@both_backends
@pytest.mark.parametrize("name", CASES)
def test_the_reference_serves_with_no_daemon(use, device, name):
    product = Product(device, *CASES[name])
    for out_dtype in (None, F32):
        out = product.run(out_dtype=out_dtype)
        assert out.dtype == (out_dtype or BF16)
        product.check(out)
    assert counts("grouped_gemm") == {"reference": 2, "no_daemon": 2}


@pytest.mark.gpu(sm=90)
def test_hopper_serves_every_form_and_a_graph_replays_on_new_data(use, start_daemon):
    use(start_daemon(allow_slower=True))
    products = [Product("cuda", *case) for case in CASES.values()]

    def step():
        return [product.run() for product in products]

    # Together, so that their compiles overlap.
    assert ovd.torch.warm(step)
    ovd.torch.stats(reset=True)
    graph, outs = capture(step)
    assert served_by("grouped_gemm") == {"grouped_gemm.hopper": len(products)}
    for product in products:
        product.refill()
    graph.replay()
    for product, out in zip(products, outs, strict=True):
        product.check(out)


@pytest.mark.gpu
def test_the_reference_can_be_captured(use):
    product = Product("cuda", *CASES["m-block"])
    graph, out = capture(product.run)
    assert counts("grouped_gemm")["reference"] == 1
    product.refill()
    graph.replay()
    product.check(out)


@both_backends
def test_operands_and_scales_take_any_strides(use, device):
    product = Product(device, *CASES["m-block"])
    product.a, product.b = product.a.mT.contiguous().mT, product.b.contiguous()
    product.scale_a = product.scale_a.mT.contiguous().mT
    product.scale_b = product.scale_b[:1].expand_as(product.scale_b)
    product.check(product.run())


@both_backends
@pytest.mark.parametrize("scaling", ["row", "block"])
def test_masked_padding_and_its_scales_have_no_effect(serving, device, scaling):
    product = Product(device, "masked", scaling, 128, 128, 512)
    rows = torch.tensor([3, 0], dtype=torch.int32, device=device)
    exact = product.exact()[0, :3]
    for tensor, nan in ((product.a.view(torch.uint8), 0x7F), (product.scale_a, torch.nan)):
        tensor.flatten(0, 1)[3:] = nan
    product.scale_b[1] = torch.nan

    fresh = product.run(counts=rows)
    given = product.run(counts=rows, out=torch.full_like(fresh, 7))
    for out, padding in ((fresh, 0), (given, 7)):
        assert_near(out[0, :3], exact, FP8)
        assert out.flatten(0, 1)[3:].eq(padding).all()
    assert counts("grouped_gemm")["leased" if device == "cuda" else "reference"] == 2


@both_backends
@pytest.mark.parametrize("compiled", [False, True])
def test_accumulating_into_out(use, device, compiled):
    product = Product(device, *CASES["k-block"])
    start = 20 * torch.randn(3, 70, 136, device=device)
    out = start.clone()

    def add(out):
        product.run(out=out, accumulate=True)

    (torch.compile(add, fullgraph=True, backend="aot_eager") if compiled else add)(out)
    product.check(out, start)
    assert torch.equal(out[1], start[1])


@both_backends
def test_compiles_whole_with_any_token_count(use, device):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def layer(a, b, offs, scale_a, scale_b):
        return -ovd.torch.grouped_gemm(a, b, offs, scale_a=scale_a, scale_b=scale_b)

    for tokens in (7, 11):
        p = Product(device, "m", "block", tokens, 136, 272, [3, 6])
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            p.check(-layer(p.a, p.b, p.offs, p.scale_a, p.scale_b))
    assert counts("grouped_gemm")["reference"] == 2


@pytest.mark.parametrize("name", CASES)
def test_the_fake_result_is_like_the_real_one(use, name):
    p = Product("cpu", *CASES[name])
    args = (p.a, p.b, p.offs, None, BF16, p.scale_a, p.scale_b)
    report = torch.library.opcheck(torch.ops.ovd.grouped_gemm, args, test_utils="test_faketensor")
    assert report == {"test_faketensor": "SUCCESS"}


@pytest.mark.parametrize("name", ["a", "b", "scale_a", "scale_b"])
def test_gradients_are_refused(use, name):
    product = Product("cpu", *CASES["m-row"])
    getattr(product, name).requires_grad_()
    out = product.run()
    product.check(out)
    with pytest.raises(NotImplementedError, match="no gradients through FP8"):
        out.sum().backward()
    with pytest.raises(ValueError, match="requires grad"):
        product.run(out=out.detach())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda p: {"scale_a": None, "scale_b": None}, "'scale_a'"),
        (lambda p: {"scale_b": None}, "'scale_b'"),
        (lambda p: {"scale_a": p.scale_a[:, :2]}, "'scale_a'"),
        (lambda p: {"scale_b": p.scale_b.mT}, "'scale_b'"),
        (lambda p: {"scale_a": p.scale_a.bfloat16()}, "'scale_a' is bf16"),
        (lambda p: {"a": p.a.bfloat16(), "b": p.b.bfloat16()}, "'scale_a'"),
        (lambda p: {"b": p.b.bfloat16()}, "'b' is bf16"),
        (lambda p: {"a": p.a.view(torch.float8_e5m2)}, "'a' has the dtype Float8_e5m2"),
        (lambda p: {"out_dtype": torch.float16}, "'out' is f16"),
        (lambda p: {"out_dtype": FP8}, "'out' is e4m3"),
    ],
)
def test_bad_input_is_named(use, change, words):
    p = Product("cpu", *CASES["m-block"])
    good = {"a": p.a, "b": p.b, "offs": p.offs, "scale_a": p.scale_a, "scale_b": p.scale_b}
    with pytest.raises(ValueError, match=words):
        ovd.torch.grouped_gemm(**good | change(p))
