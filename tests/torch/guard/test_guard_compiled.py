"""A guard under torch.compile. Most tests switch its eager guard by hand."""

import collections
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ovd.torch
from harness import both_backends, wait_until
from ovd.torch._guard.compiler import compiled
from ovd.torch._guard.records import Options, Pair

Result = collections.namedtuple("Result", "y extras")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def switched(kernel, reference, **options):
    """Gives the guard, and the list of what has run. Its first item says what runs next."""
    pair, log = Pair("switched", kernel, reference, Options(**options)), ["kernel"]

    def run(*args, **kwargs):
        log.append(log[0])
        return getattr(pair, log[0])(*args, **kwargs)

    return compiled.wrap(run, pair), log


def compile_whole(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def gated(gate, up, scale=1.0):
    return torch.nn.functional.silu(gate) * up * scale


class Gated(torch.autograd.Function):
    """Writes its gradients over its saved inputs and the incoming gradient."""

    @staticmethod
    def forward(ctx, gate, up, scale=1.0):
        ctx.save_for_backward(gate, up)
        ctx.scale = scale
        return gated(gate, up, scale)

    @staticmethod
    def backward(ctx, dy):
        gate, up = (each.data for each in ctx.saved_tensors)
        dy, silu = dy.contiguous().mul_(ctx.scale), torch.nn.functional.silu(gate)
        gate.copy_(torch.ops.aten.silu_backward(dy * up, gate))
        return gate, up.copy_(dy * silu), None


class Exp(torch.autograd.Function):
    """Keeps its input and its result where no hook sees them."""

    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.x, ctx.y = x, y.data
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy * (ctx.y + ctx.x.exp()) / 2


def results_and_gradients(function, *inputs):
    leaves = [each.detach().clone().requires_grad_() for each in inputs]
    result = function(*leaves)
    return result, torch.autograd.grad(result.square().sum(), leaves)


def assert_same(function, expected, *inputs):
    torch.testing.assert_close(
        results_and_gradients(function, *inputs),
        results_and_gradients(expected, *inputs),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_each_call_decides_anew_and_runs_one_forward_pass(compiler):
    guard, log = switched(lambda *args, scale: gated(*args, scale), gated)
    step = compile_whole(lambda a, b: guard(a + 1, b.t(), scale=0.5) * a, compiler, dynamic=True)

    def check(rows):
        a, b = torch.randn(rows, 3), torch.randn(3, rows)
        assert_same(step, lambda a, b: gated(a + 1, b.t(), 0.5) * a, a, b)

    check(5)
    with torch.compiler.set_stance("fail_on_recompile"):
        log[0] = "reference"
        check(7)
        log[0] = "kernel"
        check(9)
    assert log[1:] == ["kernel", "reference", "kernel"]


def model_of(gate, exp, softmax):
    def model(x, w):
        h = x * 2
        y = gate(h, x + w) + h
        return softmax(exp(y.tanh()) + 1, -1) * 3 + y

    return model


@pytest.mark.parametrize(
    ("device", "mode"),
    [
        ("cpu", None),
        pytest.param("cuda", None, marks=pytest.mark.gpu),
        pytest.param("cuda", "reduce-overhead", marks=pytest.mark.gpu),
    ],
)
def test_inductor_may_reuse_buffers_that_a_kernel_saves_or_overwrites(device, mode):
    gate, log = switched(Gated.apply, gated, overwrites=(0, 1, "grad_output"))
    exp, _ = switched(Exp.apply, torch.exp)
    softmax, softmax_log = switched(torch.softmax, torch.softmax)
    step = compile_whole(model_of(gate, exp, softmax), "inductor", mode=mode)
    routes = ["kernel"] * 4 + ["reference"]
    for log[0] in routes:
        torch.compiler.cudagraph_mark_step_begin()
        x, w = torch.randn(2, 6, 16, device=device)
        assert_same(step, model_of(gated, torch.exp, torch.softmax), x, w)
    assert log[1:] == routes
    assert len(softmax_log[1:]) == len(routes)


def append(cache, x, at):
    cache[at] = x
    return cache, cache.sum(0)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_cache_is_changed_in_place_without_a_copy(compiler):
    addresses = []

    def kernel(cache, x, at):
        addresses.append(cache.data_ptr())
        return append(cache, x, at)

    guard, _ = switched(kernel, append)
    step = compile_whole(lambda *args: guard(*args), compiler, dynamic=True)
    cache = torch.zeros(6, 3)
    with torch.inference_mode():
        for at in (2, 3):
            same, total = step(cache, torch.ones(3), at)
    assert same is cache
    assert total.tolist() == [2] * 3
    assert cache[:, 0].tolist() == [0, 0, 1, 1, 0, 0]
    assert addresses == [cache.data_ptr()] * 2


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_gradients_flow_through_an_argument_that_is_changed(compiler):
    def rotate(x, angle):
        x.mul_(angle.cos())

    def model(rotate):
        def step(x, angle):
            h = x + 1
            rotate(h, angle)
            return h * x

        return step

    guard, _ = switched(rotate, rotate)
    assert_same(compile_whole(model(guard), compiler), model(rotate), *torch.randn(2, 4))


def test_nested_arguments_and_results_under_autocast():
    def project(inputs, *, kind):
        y = inputs["x"] @ inputs["weights"][0]
        return Result(y, {"largest": y.argmax(), "none": None, "kind": kind})

    def model(project):
        def step(x, w):
            with torch.autocast("cpu", torch.bfloat16):
                result = project({"x": x, "weights": [w]}, kind="plain")
            assert result.extras["kind"] == "plain"
            return result.y + result.extras["largest"]

        return step

    guard, log = switched(project, project)
    assert_same(compile_whole(model(guard)), model(project), *torch.randn(2, 4, 4))
    assert log[1:] == ["kernel"]


def test_a_modules_parameters_get_gradients():
    layer, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    guard, log = switched(layer, lambda x: x @ layer.weight.t() + layer.bias)
    compile_whole(lambda x: guard(x).square().sum())(x).backward()
    expected = torch.autograd.grad(layer(x).square().sum(), [layer.weight, layer.bias])
    torch.testing.assert_close((layer.weight.grad, layer.bias.grad), expected)
    assert log[1:] == ["kernel"]


@pytest.mark.filterwarnings("ignore:ovd serves no new shape")
def test_guards_of_modules_do_not_share_a_limit_on_graphs(use):
    x = torch.randn(4, 3)
    with torch._dynamo.config.patch(recompile_limit=1):
        for norm in (torch.nn.LayerNorm(3), torch.nn.RMSNorm(3)):
            assert torch.equal(compile_whole(ovd.torch.guard(norm, norm), "eager")(x), norm(x))


def test_a_replaced_parameter_or_submodule_gets_gradients():
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 2)), torch.randn(4, 3)
    guard, _ = switched(model, model)
    step = compile_whole(lambda x: (guard(x) + model[0].bias).square().sum())

    def check():
        expected = (model(x) + model[0].bias).square().sum()
        parameters = list(model.parameters())
        gradients = [torch.autograd.grad(loss, parameters) for loss in (step(x), expected)]
        torch.testing.assert_close(*gradients)

    check()
    model[0].weight = torch.nn.Parameter(torch.randn(2, 3))
    check()
    model[0] = torch.nn.Linear(3, 2)
    check()


@pytest.mark.parametrize(
    "reference",
    [lambda x: x[x > 0].sum() * x, lambda x: x * sum(each for each in x.tolist() if each > 0)],
)
def test_a_reference_may_read_its_data(reference):
    guard, log = switched(lambda x: x.relu().sum() * x, reference)
    step = compile_whole(lambda x: guard(x) + 1, dynamic=True)
    for x in (torch.randn(5), torch.randn(7)):
        torch.testing.assert_close(step(x), reference(x) + 1)
    assert log[1:] == ["kernel"] * 2


def test_checkpoints_and_a_second_backward_pass():
    guard, _ = switched(gated, gated)
    step = compile_whole(
        lambda a, b: checkpoint(lambda: guard(a.sin(), b) * a, use_reentrant=False)
    )
    assert_same(step, lambda a, b: gated(a.sin(), b) * a, *torch.randn(2, 5))

    a = torch.randn(5, requires_grad=True)
    y = compile_whole(lambda a: guard(a, a))(a).sum()
    first, second = (torch.autograd.grad(y, a, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, torch.autograd.grad(gated(a, a).sum(), a))
    torch.testing.assert_close(second, first)


def test_what_a_kernel_saves_goes_with_the_result():
    saved = []

    def kernel(x):
        factor = x.detach() * 2
        saved.append(weakref.ref(factor.untyped_storage()))
        return x * factor

    guard, _ = switched(kernel, lambda x: x * (x.detach() * 2))
    result = compile_whole(lambda x: guard(x))(torch.ones(3, requires_grad=True))
    gc.collect()
    assert saved[0]() is not None
    del result
    assert saved[0]() is None


def test_export_and_transforms_get_the_reference():
    guard, log = switched(torch.sin, torch.sin)

    class Model(torch.nn.Module):
        def forward(self, x):
            return guard(x)

    x = torch.randn(2, 3)
    assert "ovd" not in str(torch.export.export(Model(), (x,), strict=True).graph)
    torch.testing.assert_close(compile_whole(lambda x: torch.vmap(guard)(x))(x), x.sin())
    assert not log[1:]


def test_a_guard_may_be_made_while_tracing():
    logs = []

    def make(kernel, reference):
        guard, log = switched(kernel, reference)
        logs.append(log)
        return guard

    step = compile_whole(lambda x: compiled.make_while_tracing(make, gated, gated)(x, x))
    for x in (torch.randn(3), torch.randn(4, 2)):
        torch.testing.assert_close(step(x), gated(x, x))
    assert logs == [["kernel"] * 3]


@pytest.fixture
def shared_options():
    return {"first_call": "reference", "allow_slower": True}


@both_backends
def test_a_compiled_step_follows_a_proof_and_a_ban(serving, device):
    overwrites = ("gate", "up", "grad_output")
    guard = ovd.torch.guard(Gated.apply, gated, name="gated", overwrites=overwrites)
    step = compile_whole(lambda a, b: guard(a + 1, b) * a)
    inputs = torch.randn(2, 32, 16, device=device)

    def counts():
        assert_same(step, lambda a, b: gated(a + 1, b) * a, *inputs)
        return ovd.torch.stats(reset=True)["gated"]

    assert counts()["reasons"] == {"pending": 1}
    with torch.compiler.set_stance("fail_on_recompile"):
        wait_until(lambda: counts()["leased"] == 1, "the proof")
        serving.ovctl("deny", "add", "gated")
        wait_until(lambda: counts()["reasons"] == {"operator": 1}, "the ban")
