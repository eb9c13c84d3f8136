"""ovd.torch.prenorm_gemm: results, gradients, bad input, torch.compile and CUDA graphs."""

import pytest
import torch

import ovd.torch
from harness import both_backends
from harness.shim import (
    assert_near,
    assert_prenorm_near,
    capture,
    counts,
    exact_prenorm,
    leaves,
    served_by,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*no new shape")
BF16, F32 = torch.bfloat16, torch.float32


def inputs(device, rows=(13,), n=24, k=256):
    return *leaves(device, BF16, (*rows, k)), *leaves(device, F32, (n, k))


def assert_right_gradients(results, a, b):
    """Of each result alone, so that neither can hide the other, and of both."""
    exact = exact_prenorm(a, b)
    d_out, d_sqr_sum = map(torch.randn_like, results)
    for seeds in ((d_out, d_sqr_sum), (d_out, 0 * d_sqr_sum), (0 * d_out, d_sqr_sum)):
        got = torch.autograd.grad(results, (a, b), seeds, retain_graph=True)
        wanted = torch.autograd.grad(exact, (a, b), [s.double() for s in seeds], retain_graph=True)
        for mine, theirs in zip(got, wanted, strict=True):
            assert_near(mine, theirs)


@both_backends
@pytest.mark.parametrize("rows", [(), (13,), (3, 5), (2, 1, 4), (0,), (3, 0)])
def test_any_leading_dimensions_with_no_daemon(use, device, rows):
    a, b = inputs(device, rows)
    results = ovd.torch.prenorm_gemm(a, b)
    assert counts("prenorm_gemm") == {"reference": 1, "no_daemon": 1}
    assert_prenorm_near(results, a, b)
    assert_right_gradients(results, a, b)


@both_backends
@pytest.mark.parametrize(
    "view",
    [
        lambda a, b: (a[..., 1:], b[:, 1:]),
        lambda a, b: (a[..., ::2], b[:, :128]),
        lambda a, b: (a.transpose(0, 1), b.mT.contiguous().mT),
        lambda a, b: (a[0, :1].expand(4, -1), b),
        lambda a, b: (a[..., :0], b[:, :0]),
        lambda a, b: (a, b[:0]),
    ],
)
def test_any_layout(use, device, view):
    a, b = view(*inputs(device, (3, 5)))
    assert_prenorm_near(ovd.torch.prenorm_gemm(a, b), a, b)


@both_backends
def test_one_result_and_one_gradient_can_be_used_alone(use, device):
    a, b = inputs(device)
    ovd.torch.prenorm_gemm(a, b.detach())[1].sum().backward()
    assert torch.equal(a.grad, 2 * a)
    ovd.torch.prenorm_gemm(a.detach(), b)[0].sum().backward()
    assert_near(b.grad, a.double().sum(0).expand_as(b))


def test_autocast_leaves_the_gradients_in_f32(use):
    a, b = inputs("cpu")
    seed = torch.randn(len(a), len(b))
    with torch.autocast("cpu"):
        ovd.torch.prenorm_gemm(a, b)[0].backward(seed)
    assert_near(b.grad, seed.double().T @ a.double())


def test_a_tensor_left_on_the_meta_device_is_refused(use):
    a, b = inputs("cpu")
    with pytest.raises(ValueError, match="some tensors are on the meta device"):
        ovd.torch.prenorm_gemm(a, b.to("meta"))
    assert ovd.torch.prenorm_gemm(a.to("meta"), b.to("meta"))[0].is_meta


def test_has_a_second_derivative_but_no_forward_mode_one(use):
    a, b = inputs("cpu")

    def second(function):
        (db,) = torch.autograd.grad(function(a, b)[0].square().sum(), b, create_graph=True)
        return torch.autograd.grad(db.square().sum(), b)[0]

    assert_near(second(ovd.torch.prenorm_gemm), second(exact_prenorm))
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(ovd.torch.prenorm_gemm, (a, b), (a, b))


@both_backends
def test_pytorch_finds_the_op_well_defined(serving, device):
    report = torch.library.opcheck(torch.ops.ovd.prenorm_gemm, inputs(device))
    assert set(report.values()) == {"SUCCESS"}


@both_backends
def test_compiles_whole_with_any_token_count(serving, device):
    layer = torch.compile(ovd.torch.prenorm_gemm, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7):
        a, b = inputs(device, (2, tokens))
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            results = layer(a, b)
        assert counts("prenorm_gemm")["leased" if device == "cuda" else "reference"] == 1
        assert_prenorm_near(results, a, b)
        assert_right_gradients(results, a, b)


@pytest.mark.gpu
def test_a_graph_replays_on_new_data(route):
    a, b = (tensor.detach() for tensor in inputs("cuda", k=7168))
    ovd.torch.prenorm_gemm(a, b)
    graph, results = capture(lambda: ovd.torch.prenorm_gemm(a, b))
    assert ovd.torch.stats()["prenorm_gemm"][route] == 2
    assert ("prenorm_gemm.cuda" in served_by("prenorm_gemm")) == (route == "leased")
    for _ in range(2):
        a.normal_()
        b.normal_()
        graph.replay()
        assert_prenorm_near(results, a, b)


A, B = torch.ones(4, 8, dtype=BF16), torch.ones(3, 8)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (A.float(), B, "tensor 'a' is f32"),
        (A, B.bfloat16(), "tensor 'b' is bf16"),
        (A, B.double(), "tensor 'b' has the dtype Double"),
        (A, B.T, r"'b' is f32 \[8, ?3\]"),
        (A, B[0], "expected 2 dimensions"),
        (A[0, 0], B, "no dimensions"),
    ],
)
def test_bad_input_is_named(use, a, b, words):
    with pytest.raises(ValueError, match=words):
        ovd.torch.prenorm_gemm(a, b)
