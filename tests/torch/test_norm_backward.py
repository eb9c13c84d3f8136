"""The norm's backward pass: aten's op with the hooks on, and ovd's own."""

import pytest
import torch
import torch.nn.functional as F

import ovd.torch
from harness import both_backends
from harness.shim import (
    assert_near,
    assert_same_gradients,
    counts,
    exact_norm,
    leaves,
    norm_counts,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*no new shape")
BF16, F32 = torch.bfloat16, torch.float32
LEASED = {"leased": 1}
aten_backward = torch.ops.aten._fused_rms_norm_backward


@pytest.fixture(params=["aten", "ovd"])
def norm(request, hooked):
    if request.param == "ovd":
        return ovd.torch.rms_norm
    return lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-6)


@both_backends
@pytest.mark.parametrize("shape", [(64,), (4, 16)])
@pytest.mark.parametrize("mask", [(True, True), (True, False), (False, True)])
def test_the_output_mask(hooked, device, shape, mask):
    x, weight = leaves(device, F32, (3, 5, *shape), shape)
    dy = torch.randn_like(x)
    exact = torch.autograd.grad(exact_norm(x, weight, dims=len(shape)), (x, weight), dy.double())
    with torch.no_grad():
        _, rstd = torch._fused_rms_norm(x, shape, weight, 1e-6)
        got = aten_backward(dy, x, shape, rstd, weight, mask)
    assert counts("rms_norm_backward") == LEASED
    assert tuple(each is not None for each in got) == mask
    for mine, theirs in zip(got, exact, strict=True):
        if mine is not None:
            assert mine.is_contiguous()
            assert_near(mine, theirs)


@both_backends
@pytest.mark.parametrize("dims", [1, 2])
@pytest.mark.parametrize(
    "make_dy",
    [
        pytest.param(lambda new: new(1).expand(2, 3, 4, 16), id="one-number"),
        pytest.param(lambda new: new(16).expand(2, 3, 4, 16), id="one-row"),
        pytest.param(lambda new: new(2, 3, 16, 4).mT, id="transposed"),
        pytest.param(lambda new: new(2, 4, 3, 16).transpose(1, 2), id="heads"),
        pytest.param(lambda new: new(2, 3, 4, 32)[..., 16:], id="sliced"),
    ],
)
def test_a_dy_of_any_layout_is_served(hooked, device, dims, make_dy):
    dy = make_dy(lambda *sizes: torch.randn(sizes, device=device))
    inputs = x, weight = leaves(device, F32, dy.shape, dy.shape[-dims:])
    got = torch.autograd.grad(F.rms_norm(x, weight.shape, weight, 1e-6), inputs, dy)
    assert counts("rms_norm_backward") == LEASED
    exact = torch.autograd.grad(exact_norm(x, weight, dims=dims), inputs, dy.double())
    for mine, theirs in zip(got, exact, strict=True):
        assert_near(mine, theirs)


@both_backends
@pytest.mark.parametrize(
    ("shape", "view"),
    [
        pytest.param((8 * 1024 + 1,), lambda t: t[1:].view(8, 1024), id="offset"),
        pytest.param((8, 4097), lambda t: t, id="odd"),
        pytest.param((4, 48, 128), lambda t: t[:, :32], id="qkv"),
    ],
)
def test_awkward_rows_are_served_both_ways(norm, device, shape, view):
    (base,) = leaves(device, BF16, shape)
    x = view(base)
    (weight,) = leaves(device, BF16, x.shape[-1:])
    y, exact = norm(x, weight), exact_norm(x, weight)
    assert_near(y, exact)
    assert_same_gradients(y, exact, (x, weight))
    assert norm_counts() == (LEASED, LEASED)


@pytest.mark.parametrize(
    ("backend", "dtype", "shape"),
    [
        ("host", BF16, (4, 1152)),
        pytest.param("cuda", BF16, (4, 1152), marks=pytest.mark.gpu),
        pytest.param("cuda", F32, (65536, 1, 128), marks=pytest.mark.gpu),
    ],
)
def test_an_f32_weight(serving, device, dtype, shape):
    (x,), (weight,) = leaves(device, dtype, shape), leaves(device, F32, shape[-1:])
    y, exact = ovd.torch.rms_norm(x, weight), exact_norm(x, weight)
    assert_near(y, exact)
    assert_same_gradients(y, exact, (x, weight))
    assert norm_counts() == (LEASED, LEASED)


@both_backends
def test_no_rows_give_a_zero_dweight_and_later_calls_work(norm, device):
    x, weight, later = leaves(device, BF16, (3, 0, 2520), (2520,), (3, 2520))
    y = norm(x, weight)
    dx, dweight = torch.autograd.grad(y.sum(), (x, weight))
    assert y.shape == dx.shape == x.shape
    assert torch.equal(dweight, torch.zeros_like(weight))
    counts()
    assert_same_gradients(norm(later, weight), exact_norm(later, weight), (later, weight))
    assert norm_counts() == (LEASED, LEASED)


@both_backends
def test_a_dy_that_two_branches_share_is_untouched(norm, device):
    x, r, weight = leaves(device, F32, (15, 64), (15, 64), (64,))
    dy = torch.randn_like(x)
    before = dy.clone()
    dx, dr, _ = torch.autograd.grad(r + norm(x, weight), (x, r, weight), dy)
    assert counts("rms_norm_backward") == LEASED
    assert torch.equal(dy, before)
    assert torch.equal(dr, before)
    assert_near(dx, torch.autograd.grad(exact_norm(x, weight), x, dy.double())[0])


@both_backends
def test_a_dy_that_is_also_dresidual_is_untouched(route, device):
    x, r = leaves(device, F32, (15, 64), (15, 64))
    dy = torch.randn_like(x)
    before = dy.clone()
    (dx,) = torch.autograd.grad(torch.add(*ovd.torch.rms_norm(x, residual=r)), x, dy)
    assert torch.equal(dy, before)
    assert_near(dx, torch.autograd.grad(exact_norm(x + r) + x, x, dy.double())[0])


@pytest.mark.gpu
def test_a_declined_call_gives_atens_bits(use):
    x, weight, dy = leaves("cuda", BF16, (15, 64), (64,), (15, 64))

    def gradients():
        return torch.autograd.grad(F.rms_norm(x, (64,), weight), (x, weight), dy.detach())

    stock = gradients()
    ovd.torch.enable()
    assert all(map(torch.equal, gradients(), stock))
    assert counts("rms_norm_backward") == {"stock": 1, "no_daemon": 1}


@both_backends
def test_a_dweight_needs_no_weight(route, device):
    x, dy = torch.randn(2, 15, 64, device=device)
    _, rstd = torch.ops.ovd.rms_norm(x, None, 1e-6, 0.0, False, F32)
    dx, dweight, dbias = torch.ops.ovd.rms_norm_backward(
        dy, x, rstd, None, None, 0.0, False, F32, F32
    )
    assert dx is None
    assert_near(dweight, (dy * exact_norm(x)).sum(0))
    assert_near(dbias, dy.double().sum(0))


@both_backends
def test_an_f32_dweight_of_bf16_inputs_is_as_exact_as_f32(route, device):
    x, dy = torch.randn(2, 15, 64, device=device, dtype=BF16)
    _, rstd = torch.ops.ovd.rms_norm(x, None, 1e-6, 0.0, False, BF16)
    _, dweight, _ = torch.ops.ovd.rms_norm_backward(dy, x, rstd, x[0], None, 0.0, True, F32, None)
    assert_near(dweight, (dy * exact_norm(x)).sum(0), F32)


@pytest.mark.parametrize(("weight", "offset"), [(None, 1.0), (torch.ones(8), float("inf"))])
def test_a_bad_weight_offset_is_named(use, weight, offset):
    x = torch.ones(4, 8)
    with pytest.raises(ValueError, match=f"weight_offset is {offset:g}: expected"):
        torch.ops.ovd.rms_norm_backward(x, x, x[:, 0], weight, None, offset, True, None, None)


@pytest.mark.parametrize("name", ["dy", "rstd", "weight", "dresidual"])
def test_a_tensor_of_the_wrong_size_is_named(use, name):
    x = torch.ones(4, 8)
    tensors = {"dy": x, "x": x, "rstd": x[:, 0], "weight": x[0], "dresidual": x, name: x[0, :3]}
    with pytest.raises(ValueError, match=rf"tensor '{name}' is \[3\]: expected"):
        torch.ops.ovd.rms_norm_backward(*tensors.values(), 0.0, True, None, None)
