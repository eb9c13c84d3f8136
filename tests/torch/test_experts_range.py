"""ovd's experts are finite wherever transformers' are: near f16's limit, and beside NaN."""

import itertools

import pytest
import torch

import ovd.torch
from harness import both_backends
from harness.shim import assert_near, counts
from harness.shim_experts import (
    BF16,
    EXPERTS,
    F16,
    F32,
    INNER,
    assert_right,
    chosen,
    exact_step,
    inputs,
    make,
    step,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*no new shape")

IDLE = 2
F16_MAX = torch.finfo(F16).max


@pytest.fixture(autouse=True)
def _registered():
    ovd.torch.register_experts()


def constant(device, gate_up, down, weight, dy=1e-3):
    """An f16 module and its inputs. A row of `gate_up_proj` or `down_proj` adds up to that."""
    module, (x, index, weights, _) = make(device, F16), inputs(device, F16, tokens=1)
    with torch.no_grad():
        module.gate_up_proj.fill_(gate_up / x.shape[1])
        module.down_proj.fill_(down / INNER)
        x.fill_(1), weights.fill_(weight)
    return module, (x, index, weights, torch.full_like(x, dy))


@both_backends
@pytest.mark.parametrize(
    ("gate_up", "down", "weight"),
    [
        (170, 1 / 16, 2.5),
        (170, 1 / 16, -2.5),
        (250, 1 / 1024, 200),
        (600, 1, 0.01),
        (100, 64, 0.01),
        (8, 32000, 0.001),
        (170, 1, 0),
        (0.05, 1, 1000),
    ],
)
def test_f16_results_that_fit_are_right(use, device, gate_up, down, weight):
    module, given = constant(device, gate_up, down, weight)
    assert_near(module(*given[:3]), exact_step(module, *given)[0], slack=3)
    assert counts("grouped_gemm")["stock"] == 2


@both_backends
@pytest.mark.parametrize(("gate", "bias"), [("silu", False), ("gelu", False), ("none", True)])
@pytest.mark.parametrize("routing_dtype", [F16, F32], ids=str)
def test_f16_is_finite_wherever_stock_is(use, device, gate, bias, routing_dtype):
    module, near_the_limit = make(device, F16, gate, bias, shared=True), 0
    down = module.down_proj.detach().clone()
    sizes = itertools.product([1, 60], [1 / 64, 16], [0, 1e-3, 0.3, 8], [1, 2**7, 2**13])
    for x_size, down_size, weight_size, loss_scale in sizes:
        x, index, weights, dy = (each.to(device) for each in inputs("cpu", F16, tokens=4))
        given = (x * x_size, index, weights.to(routing_dtype) * weight_size, dy * loss_scale)
        module.down_proj.data = down * down_size
        stock = step(chosen(module, "grouped_mm"), *given)
        for ours, theirs in zip(step(module, *given), stock, strict=True):
            # Nearer to the limit, rounding decides.
            fits = theirs.abs() < 0.75 * F16_MAX
            assert ours[fits].isfinite().all(), (x_size, down_size, weight_size, loss_scale)
            near_the_limit += bool(fits.all() and theirs.abs().max() > F16_MAX / 8)
    assert near_the_limit


@both_backends
def test_f16_gradients_take_the_loss_scale_that_stocks_do(use, device):
    module, (x, index, weights, dy) = constant(device, 0.25, down=8 * INNER, weight=1e-3, dy=512)
    given = (x, index, weights.float(), dy)
    assert_right(step(module, *given), module, given, F16)


@both_backends
def test_a_zero_f16_routing_weight_has_its_gradient(use, device):
    module, (x, index, weights, dy) = make(device, F16), inputs(device, F16)
    given = (x * 8, index, weights * 0, dy / 4096)
    assert_near(step(module, *given)[2], exact_step(module, *given)[2], slack=3)


def test_a_wider_inputs_gradient_may_exceed_f16(use):
    module, (x, index, weights, dy) = constant("cpu", 16, 1, weight=1, dy=1)
    module.gate_up_proj.data *= 64
    given = (x.float() / 64, index, weights, dy.float() * 1.5)
    dx, exact = step(module, *given)[1], exact_step(module, *given)[1]
    assert exact.min() > F16_MAX
    assert_near(dx, exact, F16, slack=3)


FORMS = pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (BF16, ("silu", False, False)),
        (BF16, ("silu", False, False, 3 * INNER)),
        (BF16, ("own", False, False)),
        (BF16, ("own", True, True)),
        (F16, ("silu", True, False)),
        (F32, ("none", True, False)),
    ],
    ids=str,
)


@both_backends
@FORMS
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("tokens", [2, 400])
def test_what_no_token_touches_changes_no_bit(use, device, dtype, options, poison, tokens):
    assert_untouched_poison_is_ignored(make(device, dtype, *options, shared=True), poison, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [("silu", False, False), ("own", True, True)], ids=str)
def test_leased_kernels_ignore_what_no_token_touches(serving, options):
    assert_untouched_poison_is_ignored(make("cuda", BF16, *options), torch.nan, tokens=400)
    assert counts("grouped_gemm")["leased"]


def assert_untouched_poison_is_ignored(module, poison, tokens):
    like = module.down_proj
    x, index, weights, dy = inputs(like.device, like.dtype, tokens, elsewhere=0.3)
    # The last expert is idle too, as it is the one that a clamped index would name.
    index[index == EXPERTS - 1] = EXPERTS
    index[0] = EXPERTS
    ovd.torch.warm(lambda: step(module, x, index, weights, dy))
    clean = step(module, x, index, weights, dy)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter[IDLE] = parameter[-1] = poison
        weights[index == EXPERTS] = x[0] = dy[0] = poison
    assert all(map(torch.equal, step(module, x, index, weights, dy), clean))


@both_backends
@FORMS
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_one_bad_element_spreads_no_further_than_in_stock(use, device, dtype, options, poison):
    module = make(device, dtype, *options, shared=True)
    x, index, weights, dy = inputs(device, dtype)
    busy = index[0, 0]
    rows = [x[0], weights[0], dy[0], *(each[busy] for each in module.parameters())]
    for element in (row.detach().view(-1)[:1] for row in rows):
        old = element.clone()
        element.fill_(poison)
        stock = step(chosen(module, "grouped_mm"), x, index, weights, dy)
        assert not all(each.isfinite().all() for each in stock) or poison == torch.inf
        for ours, theirs in zip(step(module, x, index, weights, dy), stock, strict=True):
            assert ours[theirs.isfinite()].isfinite().all()
        element.copy_(old)


@both_backends
def test_a_bias_gradient_does_not_hide_an_overflow(use, device):
    module, given = make(device, F16, bias=True), inputs(device, F16)
    given[3][0, 5] = torch.inf
    *_, d_bias = step(module, *given)
    assert (~d_bias.isfinite()).nonzero().tolist() == [[e, 5] for e in sorted(given[1][0].tolist())]
