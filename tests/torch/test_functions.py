"""ovd.torch.rms_norm and grouped_gemm: results, gradients, bad input and torch.compile."""

import pytest
import torch

import ovd.torch
from harness import both_backends
from harness.shim import assert_near, assert_same_gradients, counts, exact_gemm, exact_norm, leaves

pytestmark = pytest.mark.filterwarnings("ignore:.*no new shape")
BF16, F32 = torch.bfloat16, torch.float32


@both_backends
@pytest.mark.parametrize(
    ("weight_dtype", "options"),
    [
        (BF16, {}),
        (BF16, {"weight_offset": 1.0}),
        (F32, {"round_before_weight": True, "out_dtype": F32}),
    ],
)
def test_rms_norm(route, device, weight_dtype, options):
    (x,), (weight,) = leaves(device, BF16, (3, 7, 64)), leaves(device, weight_dtype, (64,))
    y = ovd.torch.rms_norm(x, weight, 1e-5, **options)
    assert counts()[route if options or route == "leased" else "stock"] == 1
    exact = exact_norm(x, weight.double() + options.get("weight_offset", 0), 1e-5)
    assert y.dtype == options.get("out_dtype", BF16)
    assert_near(y, exact, BF16)
    assert_same_gradients(y, exact, (x, weight))


@both_backends
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[:, 1:],
        lambda t: t.mT,
        lambda t: t[0],
        lambda t: t[:1].expand(5, -1),
        lambda t: t[:0],
        lambda t: t[:, :0],
    ],
)
def test_rms_norm_takes_any_layout(use, device, view):
    (base,) = leaves(device, F32, (6, 33))
    x = view(base)
    (weight,) = leaves(device, F32, x.shape[-1:])
    y = ovd.torch.rms_norm(x, weight)
    assert_near(y, exact_norm(x, weight))
    assert_same_gradients(y, exact_norm(view(base), weight), (base, weight))


@both_backends
def test_rms_norm_has_a_second_derivative(use, device):
    x, weight = leaves(device, F32, (4, 16), (16,))

    def penalty(y):
        return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0].square().sum()

    exact = penalty(exact_norm(x, weight))
    assert_same_gradients(penalty(ovd.torch.rms_norm(x, weight)), exact, (x, weight), slack=10)


def test_a_forward_mode_derivative_is_refused(use):
    x = torch.randn(2, 4, 4)
    for function in (ovd.torch.rms_norm, lambda a: ovd.torch.grouped_gemm(a, x)):
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(function, (x,), (x,))


@both_backends
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        pytest.param((20, 9), (3, 9, 7), id="m"),
        pytest.param((9, 20), (20, 7), id="k"),
        pytest.param((3, 9, 7), (7, 20), id="n"),
        pytest.param((3, 9, 7), (3, 7, 5), id="batched"),
    ],
)
def test_grouped_gemm(use, device, a_shape, b_shape):
    a, b = leaves(device, BF16, a_shape, b_shape)
    ends = None if a.dim() == b.dim() == 3 else [5, 5, 17]
    offs = ends and torch.tensor(ends, dtype=torch.int32, device=device)
    out = ovd.torch.grouped_gemm(a, b, offs)
    assert_near(out, exact_gemm(a, b, ends))
    assert_same_gradients(out, exact_gemm(a, b, ends), (a, b))
    assert counts("grouped_gemm") == {"reference": 3, "no_daemon": 3}


@both_backends
def test_masked_padding_has_no_effect(use, device):
    a, b = leaves(device, F32, (2, 6, 8), (2, 8, 4))
    rows = torch.tensor([4, 0], dtype=torch.int32, device=device)
    valid = (torch.arange(6, device=device) < rows[:, None])[..., None]
    out = ovd.torch.grouped_gemm(a.where(valid, torch.nan), b, counts=rows)
    exact = exact_gemm(a.where(valid, 0), b)
    assert_near(out, exact)
    assert_same_gradients(out, exact, (a, b))


@both_backends
@pytest.mark.parametrize("compiled", [False, True])
def test_accumulating_into_out(serving, device, compiled):
    a, b = (t.detach() for t in leaves(device, BF16, (16, 32), (32, 8)))
    offs = torch.tensor([8, 32], dtype=torch.int32, device=device)
    out = torch.ones(2, 16, 8, device=device)

    def add(out):
        ovd.torch.grouped_gemm(a, b, offs, out=out, accumulate=True)

    (torch.compile(add, fullgraph=True, backend="aot_eager") if compiled else add)(out)
    assert_near(out, 1 + exact_gemm(a, b, [8, 32]), BF16)
    assert out._version > 0
    assert counts("grouped_gemm")["leased" if device == "cuda" else "reference"] == 1


X, OFFS = torch.ones(4, 8), torch.tensor([4], dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ovd.torch.rms_norm(X.double()), "tensor 'x' has the dtype Double"),
        (lambda: ovd.torch.rms_norm(X.int()), "tensor 'x' is i32"),
        (lambda: ovd.torch.rms_norm(X.to_sparse()), "sparse_coo"),
        (lambda: ovd.torch.rms_norm(X[0, 0]), "no dimensions"),
        (lambda: ovd.torch.rms_norm(X, torch.ones(7)), r"'weight' is f32 \[7\], and x is"),
        (lambda: ovd.torch.rms_norm(X, out_dtype=BF16), "tensor 'y' is bf16"),
        (lambda: ovd.torch.grouped_gemm(X, torch.ones(1, 8, 2)), "'offs' is missing"),
        (lambda: ovd.torch.grouped_gemm(X, torch.ones(1, 8, 2), OFFS.long()), "dtype Long"),
        (lambda: ovd.torch.grouped_gemm(X[0], X), "expected 2 or 3 dimensions"),
        (lambda: ovd.torch.grouped_gemm(X, X.T, OFFS, accumulate=True), "needs `out`"),
        (lambda: ovd.torch.grouped_gemm(X, torch.ones(1, 8, 8), OFFS, out=X), "overlaps 'a'"),
    ],
)
def test_bad_input_is_named(serving, call, words):
    with pytest.raises(ValueError, match=words):
        call()


@both_backends
def test_pytorch_finds_the_ops_well_defined(serving, device):
    x, weight, b = leaves(device, F32, (8, 64), (64,), (2, 64, 8))
    offs = torch.tensor([3, 8], dtype=torch.int32, device=device)
    cases = {
        torch.ops.ovd.rms_norm: (x, weight, 1e-6, 0.0, False, F32),
        torch.ops.ovd.module_rms_norm: (x, weight, 1e-6, 0.0, False, F32),
        torch.ops.ovd.grouped_gemm: (x, b, offs, None, F32),
    }
    for op, args in cases.items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@both_backends
def test_compiles_whole_with_any_token_count(serving, device):
    weight, b = leaves(device, F32, (64,), (2, 64, 8))
    offs = torch.tensor([3, 5], dtype=torch.int32, device=device)

    @torch.compile(fullgraph=True, dynamic=True)
    def layer(x):
        return ovd.torch.grouped_gemm(ovd.torch.rms_norm(x * 2, weight), b, offs) + 1

    for tokens in (5, 9):
        (x,) = leaves(device, F32, (tokens, 64))
        out, exact = layer(x), exact_gemm(exact_norm(x * 2, weight), b, [3, 5]) + 1
        assert counts()["leased"] == 1
        assert_near(out, exact)
        assert_same_gradients(out, exact, (x, weight, b))
