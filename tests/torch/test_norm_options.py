"""ovd.torch.rms_norm with a bias, a residual and in place."""

import pytest
import torch

import ovd.torch
from harness import both_backends
from harness.shim import assert_near, counts, exact_add_norm, exact_norm, leaves, norm_counts

pytestmark = pytest.mark.filterwarnings("ignore:.*no new shape")
BF16, F32 = torch.bfloat16, torch.float32
ROWS, ROW = (3, 5, 64), (64,)


def assert_gradients(outputs, exact, inputs, dtype=None):
    """Through all of the outputs at once."""
    dys = [torch.randn_like(each) for each in outputs]
    wanted = torch.autograd.grad(exact, inputs, [dy.double() for dy in dys])
    for mine, theirs in zip(torch.autograd.grad(outputs, inputs, dys), wanted, strict=True):
        assert_near(mine, theirs, dtype, slack=2)


@both_backends
@pytest.mark.parametrize("row_dtype", [BF16, F32], ids=["bf16", "f32"])
def test_bias_and_residual(route, device, row_dtype):
    x, residual = leaves(device, BF16, ROWS, ROWS)
    weight, bias = leaves(device, row_dtype, ROW, ROW)
    y, h = ovd.torch.rms_norm(x, weight, bias=bias, residual=residual, out_dtype=row_dtype)
    exact = exact_add_norm(x, residual, weight, bias)
    assert y.dtype == row_dtype
    assert_near(y, exact[0])
    assert torch.equal(h, x + residual)
    assert_gradients((y, h), exact, (x, residual, weight, bias), BF16)
    forward, backward = norm_counts()
    assert forward[route] == backward["leased" if route == "leased" else "stock"] == 1


@both_backends
def test_a_bias_needs_no_weight(route, device):
    x, bias = leaves(device, F32, ROWS, ROW)
    y, exact = ovd.torch.rms_norm(x, bias=bias), exact_norm(x) + bias
    assert_near(y, exact)
    assert_gradients([y], [exact], (x, bias))


@pytest.mark.parametrize("learner", range(4), ids=["x", "residual", "weight", "bias"])
def test_each_gradient_alone(route, learner):
    inputs = [torch.randn(shape) for shape in (ROWS, ROWS, ROW, ROW)]
    x, residual, weight, bias = inputs
    inputs[learner].requires_grad_()
    y, h = ovd.torch.rms_norm(x, weight, bias=bias, residual=residual)
    assert_gradients([y * h], [torch.mul(*exact_add_norm(*inputs))], [inputs[learner]])


@pytest.mark.parametrize("used", [0, 1], ids=["y", "sum"])
def test_one_output_is_unused(serving, used):
    x, residual, weight = leaves("cpu", F32, ROWS, ROWS, ROW)
    got, exact = (
        ovd.torch.rms_norm(x, weight, residual=residual),
        exact_add_norm(x, residual, weight),
    )
    assert_gradients([got[used]], [exact[used]], (x, residual))
    assert counts("rms_norm_backward") == ({} if used else {"leased": 1})


def test_x_and_the_residual_get_a_grad_each(serving):
    x, residual = leaves("cpu", F32, ROWS, ROWS)
    for _ in range(2):
        ovd.torch.rms_norm(x, residual=residual)[0].sum().backward()
    (once,) = torch.autograd.grad(exact_add_norm(x, residual)[0].sum(), x)
    assert_near(x.grad, 2 * once)
    assert_near(residual.grad, 2 * once)


@both_backends
@pytest.mark.parametrize(
    "view",
    [lambda t: t[..., 1:], lambda t: t.mT, lambda t: t[:1].expand(3, -1, -1), lambda t: t[:, :0]],
    ids=["sliced", "transposed", "expanded", "empty"],
)
def test_a_residual_of_any_layout(use, device, view):
    (base,) = leaves(device, F32, ROWS)
    shape = view(base).shape
    x, bias = leaves(device, F32, shape, shape[-1:])
    got = ovd.torch.rms_norm(x, bias=bias, residual=view(base))
    exact = exact_add_norm(x, view(base), bias=bias)
    assert_near(got[0], exact[0])
    assert_gradients(got, exact, (x, base, bias))


def test_second_derivative(use):
    inputs = x, residual, weight, bias = leaves("cpu", F32, ROWS, ROWS, ROW, ROW)

    def penalty(y, h):
        first = torch.autograd.grad((y * h).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    got = penalty(*ovd.torch.rms_norm(x, weight, bias=bias, residual=residual))
    for mine, theirs in zip(got, penalty(*exact_add_norm(*inputs)), strict=True):
        assert_near(mine, theirs, slack=10)


@both_backends
@pytest.mark.parametrize("stream_dtype", [BF16, F32], ids=["bf16", "f32"])
def test_autocast_adds_as_pytorch_does(use, device, stream_dtype):
    (x,), (residual,) = leaves(device, BF16, ROWS), leaves(device, stream_dtype, ROWS)
    weight, bias = leaves(device, F32, ROW, ROW)
    with torch.autocast(device, BF16):
        y, h = ovd.torch.rms_norm(x, weight, bias=bias, residual=residual)
    exact = exact_add_norm(x.to(stream_dtype), residual, weight, bias)
    assert y.dtype == h.dtype == stream_dtype
    assert torch.equal(h, x + residual)
    assert_near(y, exact[0])
    assert_gradients((y, h), exact, (x, residual, weight, bias), BF16)


@both_backends
@pytest.mark.parametrize("width", [64, 48], ids=["whole", "sliced"])
def test_in_place(route, device, width):
    base = torch.randn(ROWS, device=device, dtype=BF16)
    x, rest = base[..., :width], base[..., width:].clone()
    residual = torch.randn_like(x)
    weight, bias = torch.randn(2, width, device=device, dtype=BF16)
    exact = exact_add_norm(x, residual, weight, bias)
    y, h = ovd.torch.rms_norm(x, weight, bias=bias, residual=residual, inplace=True)
    assert counts()[route] == 1
    assert y is x
    assert h is residual
    assert_near(x, exact[0])
    assert_near(residual, exact[1])
    assert torch.equal(base[..., width:], rest)


def test_in_place_in_the_daemon(use, start_daemon):
    use(start_daemon(first_call="wait", allow_slower=True, run="isolated"))
    x, residual = torch.randn(2, *ROWS)
    exact = exact_add_norm(x, residual)
    ovd.torch.rms_norm(x, residual=residual, inplace=True)
    assert counts() == {"isolated": 1}
    assert_near(x, exact[0])
    assert_near(residual, exact[1])


@pytest.mark.parametrize("shape", [ROWS, (3, 0, 64)])
def test_in_place_without_a_residual(route, shape):
    with torch.inference_mode():
        x = torch.randn(shape)
        exact = exact_norm(x)
        assert ovd.torch.rms_norm(x, inplace=True) is x
    assert_near(x, exact)


@pytest.mark.parametrize("saved", [0, 1], ids=["x", "residual"])
def test_autograd_notices_what_is_overwritten(use, saved):
    (scale,), pair = leaves("cpu", F32, ROW), [torch.randn(ROWS), torch.randn(ROWS)]
    loss = (pair[saved] * scale).sum()
    ovd.torch.rms_norm(pair[0], residual=pair[1], inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_in_place_leaves_a_lazy_clone_alone(use):
    x, residual = torch.randn(ROWS), torch.randn(ROWS)
    before, twins = [x.clone(), residual.clone()], [x._lazy_clone(), residual._lazy_clone()]
    ovd.torch.rms_norm(x, residual=residual, inplace=True)
    assert all(map(torch.equal, twins, before))


def layers(x, residual, weight, bias, inplace):
    x, residual = x * 2, residual * 2
    for _ in range(2):
        x, residual = ovd.torch.rms_norm(x, weight, bias=bias, residual=residual, inplace=inplace)
    return ovd.torch.rms_norm(x, weight, inplace=inplace), residual


def exact_layers(x, residual, weight, bias):
    x, residual = x * 2, residual * 2
    for _ in range(2):
        x, residual = exact_add_norm(x, residual, weight, bias)
    return exact_norm(x, weight), residual


def test_in_place_has_gradients(route):
    inputs = leaves("cpu", F32, ROWS, ROWS, ROW, ROW)
    assert_gradients(layers(*inputs, inplace=True), exact_layers(*inputs), inputs)


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[:]], ids=["leaf", "view"])
@pytest.mark.parametrize("name", ["x", "residual"])
def test_a_leaf_is_not_overwritten(use, name, view):
    tensors = {"x": torch.ones(ROWS), "residual": torch.ones(ROWS)}
    tensors[name] = view(tensors[name].requires_grad_())
    with pytest.raises(RuntimeError, match=f"'{name}' is a leaf that requires grad"):
        ovd.torch.rms_norm(**tensors, inplace=True)
    assert all(each.eq(1).all() for each in tensors.values())
    with torch.no_grad():
        ovd.torch.rms_norm(**tensors, inplace=True)
    assert tensors["residual"].eq(2).all()


def test_one_tensor_is_not_overwritten_twice_while_autograd_records(use):
    x = torch.ones(ROWS, requires_grad=True) * 2
    with pytest.raises(ValueError, match="views of one tensor"):
        ovd.torch.rms_norm(x, residual=x[:], inplace=True)
    assert x.eq(2).all()


def test_an_inference_tensor_is_not_overwritten(use):
    with torch.inference_mode():
        x = torch.full(ROWS, 2.0)
    with pytest.raises(RuntimeError, match="inference tensor"):
        ovd.torch.rms_norm(x, inplace=True)
    assert x.eq(2).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda x: {"bias": x[0, :7]}, r"'bias' is bf16 \[7\], and x is"),
        (lambda x: {"bias": x[0].half()}, "'bias' is f16"),
        (lambda x: {"residual": x.float()}, "'residual' is f32"),
        (lambda x: {"residual": x.view(8, 4)}, r"'residual' is bf16 \[8, 4\]"),
        (lambda x: {"inplace": True, "out_dtype": F32}, "out_dtype must be x's"),
        (lambda x: {"inplace": True, "residual": x}, "must be two tensors"),
        (lambda x: {"inplace": True, "residual": x[:]}, "overlaps"),
        (lambda x: {"inplace": True, "weight": x[0]}, "overlaps"),
        (lambda x: {"inplace": True, "residual": x[0].clone().expand(4, 8)}, "'residual_out'"),
    ],
)
def test_bad_input_is_named(route, options, words):
    x = torch.full((4, 8), 2.0, dtype=BF16)
    with pytest.raises(ValueError, match=words):
        ovd.torch.rms_norm(x, **options(x))
    assert x.eq(2).all()


@both_backends
def test_pytorch_finds_the_ops_well_defined(use, device):
    learners = leaves(device, F32, ROWS, ROWS, ROW, ROW)
    x, residual, weight, bias = learners
    cases = [
        (torch.ops.ovd.rms_norm, (x, None, 1e-6, 0.0, False, F32, bias)),
        (torch.ops.ovd.add_rms_norm, (x, weight, 1e-6, 1.0, False, F32, bias, residual)),
    ]
    x, residual, weight, bias = (each.detach() for each in learners)
    inputs = (residual, x, torch.rand(*ROWS[:-1], 1, device=device), weight, None, 0.0)
    cases += [
        (torch.ops.ovd.rms_norm_in_place, (x, weight, 1e-6, 0.0, False, bias, residual)),
        (torch.ops.ovd.rms_norm_in_place, (x, None, 1e-6, 0.0, False, None, None)),
        (torch.ops.ovd.rms_norm_backward, (*inputs, True, F32, F32)),
        (torch.ops.ovd.rms_norm_backward, (*inputs, False, F32, None)),
    ]
    for op, args in cases:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("inplace", [False, True])
def test_compiles_whole_with_gradients(serving, inplace):
    compiled = torch.compile(layers, fullgraph=True, dynamic=True)
    for tokens in (5, 7):
        inputs = leaves("cpu", F32, (tokens, 64), (tokens, 64), ROW, ROW)
        got, exact = compiled(*inputs, inplace), exact_layers(*inputs)
        assert_near(got[0], exact[0])
        assert_gradients(got, exact, inputs)
        assert norm_counts() == ({"leased": 3}, {"leased": 3})


@both_backends
def test_compiled_in_place_changes_its_arguments(serving, device):
    x, residual = torch.randn(ROWS, device=device), torch.randn(ROWS, device=device)
    exact = exact_add_norm(x, residual)
    torch.compile(ovd.torch.rms_norm, fullgraph=True)(x, residual=residual, inplace=True)
    assert counts() == {"leased": 1}
    assert_near(x, exact[0])
    assert_near(residual, exact[1])
    assert min(x._version, residual._version) > 0
