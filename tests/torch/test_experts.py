"""The "ovd" experts implementation, against a loop over the experts in f64."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.utils.checkpoint

import ovd.torch
from harness import both_backends
from harness.shim import TOLERANCE, assert_near, counts, is_hopper, qwen3_moe, train
from harness.shim_experts import (
    BF16,
    F16,
    F32,
    INNER,
    TOKENS,
    TOP_K,
    WIDTH,
    assert_right,
    inputs,
    make,
    skip_unless_compiled_by_ovd,
    step,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*no new shape")

GATES = ("silu", "gelu", "own", "none")
# The gate, bias, transposition and inner width of a module for each order of ovd's steps.
FORMS = [
    ("silu", False, False, INNER),
    ("silu", False, False, 3 * INNER),
    ("gelu", False, False, INNER),
    ("own", True, True, INNER),
]


@pytest.fixture
def shared_options():
    """Calls do not wait, so that warm() has all of a step's kernels compiled at once."""
    return {"allow_slower": True}


@pytest.fixture(autouse=True)
def _registered():
    ovd.torch.register_experts()


def warm(work):
    assert ovd.torch.warm(work)
    ovd.torch.stats(reset=True)


def assert_products(device, count):
    """No host override is shipped."""
    if device == "cuda" and is_hopper():
        assert ovd.torch.stats()["grouped_gemm"]["served_by"] == {"grouped_gemm.hopper": count}
    assert counts("grouped_gemm")["leased" if device == "cuda" else "stock"] == count


@pytest.mark.parametrize(
    ("backend", "gate", "bias", "transposed"),
    [("host", *options) for options in itertools.product(GATES, [False, True], [False, True])]
    + [
        pytest.param("cuda", *options, marks=pytest.mark.gpu)
        for options in [("silu", False, False), ("own", True, True)]
    ],
)
@pytest.mark.parametrize("elsewhere", [0.0, 0.4, 1.0])
def test_outputs_and_gradients(serving, device, gate, bias, transposed, elsewhere):
    dtype = BF16 if device == "cuda" else F32
    module = make(device, dtype, gate, bias, transposed, shared=True)
    given = inputs(device, dtype, elsewhere=elsewhere)
    warm(lambda: step(module, *given))
    results = step(module, *given)
    assert_products(device, 6)
    assert_right(results, module, given, dtype)
    assert all(gradient.is_contiguous() for gradient in results[3:])
    assert all(map(torch.equal, results, step(module, *given)))
    with torch.no_grad():
        assert torch.equal(module(*given[:3]), results[0])


@pytest.fixture
def empty_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    with warnings.catch_warnings(action="ignore"):
        yield
    torch.use_deterministic_algorithms(False)


@both_backends
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("tokens", [2, 400])
def test_with_no_daemon_pytorch_computes_it(use, empty_is_nan, device, dtype, tokens):
    module = make(device, dtype, bias=True, shared=True)
    given = inputs(device, dtype, tokens, elsewhere=0.4)
    assert_right(step(module, *given), module, given, dtype)
    assert counts("grouped_gemm") == {"stock": 6, "no_daemon": 6}


@both_backends
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("tokens", [TOKENS, 400])
@pytest.mark.parametrize("options", FORMS, ids=str)
def test_the_forward_bits_do_not_depend_on_what_has_gradients(use, device, dtype, tokens, options):
    """Reentrant checkpointing runs without gradients, and then with them."""
    module = make(device, dtype, *options, shared=True)
    given = inputs(device, dtype, tokens, elsewhere=0.2)
    results = step(module, *given)
    assert_right(results, module, given, dtype)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(module(*given[:3]), results[0])

    x, index, weights, dy = given
    leaves = (x, weights, *module.parameters())
    for learner, wanted in zip(leaves, results[1:], strict=True):
        for leaf in leaves:
            leaf.requires_grad_(leaf is learner)
        out = module(x, index, weights)
        assert torch.equal(out, results[0])
        assert torch.equal(torch.autograd.grad(out, learner, dy)[0], wanted)


def test_a_hook_on_the_activation_runs(use):
    module, given = make("cpu", F32), inputs("cpu", F32)
    module.act_fn.register_forward_hook(lambda _module, _inputs, out: out * 2)
    assert_right(step(module, *given), module, given, F32)


def test_a_declined_product_is_not_offered_again_by_the_hook(hooked):
    step(make("cpu", F32), *inputs("cpu", F32))
    assert counts("grouped_gemm") == {"stock": 6, "unsupported": 6}


@both_backends
def test_no_tokens(use, device):
    module = make(device, BF16, bias=True)
    out, dx, dweights, *gradients = step(module, *inputs(device, BF16, tokens=0))
    assert (out.shape, dx.shape, dweights.shape) == ((0, WIDTH), (0, WIDTH), (0, TOP_K))
    assert not any(gradient.any() for gradient in gradients)


def test_frozen_experts_cost_no_products(use):
    module, given = make("cpu", F32).requires_grad_(False), inputs("cpu", F32)
    module(*given[:3]).sum().backward()
    assert counts("grouped_gemm")["stock"] == 4


@both_backends
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("x_dtype", "weight_dtype"), [(F32, BF16), (BF16, F32), (F32, F32)])
def test_autocast(use, device, bias, x_dtype, weight_dtype):
    module, given = make(device, weight_dtype, bias=bias), inputs(device, x_dtype)
    with torch.autocast(device, BF16):
        results = step(module, *given)
    assert results[0].dtype == x_dtype
    assert_right(results, module, given, BF16)


def test_autocast_does_not_round_around_a_bias(use):
    module, given = make("cpu", F32, bias=True), inputs("cpu", F32)[:3]
    with torch.autocast("cpu", BF16):
        out = module(*given)
    assert torch.equal(out, module(*given))


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("options", FORMS, ids=str)
def test_second_derivatives(use, dtype, options):
    module = make("cpu", dtype, *options)
    x, index, weights, dy = inputs("cpu", dtype, elsewhere=0.2)
    dy = dy / 16

    def second():
        wrt = (x, weights, *module.parameters())
        first = torch.autograd.grad(module(x, index, weights).square(), wrt, dy, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), wrt)

    ours = second()
    module.config._experts_implementation = "eager"
    for got, wanted in zip(ours, second(), strict=True):
        assert_near(got, wanted, slack=4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(use, reentrant):
    module, given = make("cpu", F32), inputs("cpu", F32)
    x, index, weights, dy = given
    out = torch.utils.checkpoint.checkpoint(module, x, index, weights, use_reentrant=reentrant)
    out.backward(dy)
    gradients = (each.grad for each in (x, weights, *module.parameters()))
    assert_right((out, *gradients), module, given, F32)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="transformers cannot export on the CPU")
def test_an_exported_graph_does_not_need_ovd(use):
    module, given = make("cpu", BF16), inputs("cpu", BF16)[:3]
    exported = torch.export.export(module, given)
    assert "ops.ovd" not in exported.graph_module.code
    assert_near(exported.module()(*given), module(*given), slack=3)


@both_backends
@pytest.mark.parametrize(
    ("dtype", "options"), [(BF16, FORMS[0]), (BF16, FORMS[3]), (F16, FORMS[1])], ids=str
)
def test_compiles_whole_with_any_token_count(serving, device, dtype, options):
    skip_unless_compiled_by_ovd(device)
    torch.compiler.reset()
    module = make(device, dtype, *options)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(TOKENS, "default"), (TOKENS + 2, "fail_on_recompile")]:
        given = inputs(device, dtype, tokens, elsewhere=0.2)
        warm(lambda given=given: step(module, *given))
        with torch.compiler.set_stance(stance):
            results = step(compiled, *given)
        assert_products(device, 6)
        assert_right(results, module, given, dtype)


@pytest.mark.slow
def test_inductor_compiles_it(use):
    skip_unless_compiled_by_ovd("cpu")
    module, given = make("cpu", F32), inputs("cpu", F32, elsewhere=0.2)
    assert_right(step(torch.compile(module, fullgraph=True), *given), module, given, F32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "route"), [(BF16, "leased"), (BF16, "stock"), (F16, "reference")], ids=str
)
def test_a_graph_replays_with_new_routing(request, use, dtype, route):
    if route == "leased":
        request.getfixturevalue("serving")
    elif route == "stock" and not is_hopper():
        pytest.skip("aten's kernel for this GPU may read the offsets on the host")
    with torch.cuda.stream(torch.cuda.Stream()):
        module, given = make("cuda", dtype), inputs("cuda", dtype)
        ovd.torch.warm(lambda: step(module, *given))
    ovd.torch.stats(reset=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(module, *given)
    assert counts("grouped_gemm")[route] == 6
    for old, new in zip(given, inputs("cuda", dtype, elsewhere=0.3), strict=True):
        old.detach().copy_(new.detach())
    graph.replay()
    assert_right(results, module, given, dtype)


@pytest.mark.gpu(sm=90)
@pytest.mark.parametrize("options", FORMS, ids=str)
def test_nothing_waits_for_the_gpu(use, options):
    module, given = make("cuda", BF16, *options), inputs("cuda", BF16, 400, elsewhere=0.2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(module, *given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(results, module, given, BF16)


@pytest.mark.gpu(sm=90)
def test_a_qwen3_moe_of_real_sizes_trains_as_stock_does(serving):
    stock = qwen3_moe("cuda", layers=2)
    model = copy.deepcopy(stock)
    ids = torch.randint(model.config.vocab_size, (2, 1024), device="cuda")
    wanted = train(stock, ids, steps=5)
    assert wanted[-1] < wanted[0] - 0.3

    assert len(ovd.torch.patch(model).experts) == 2
    warm(lambda: model(ids, labels=ids).loss.backward())
    model.zero_grad()
    assert train(model, ids, steps=5) == pytest.approx(wanted, abs=TOLERANCE[BF16] * wanted[0])
    assert_products("cuda", 5 * 2 * 6)
