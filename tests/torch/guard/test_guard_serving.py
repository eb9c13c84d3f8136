"""A guard's calls in a job: who serves them, and what changes that."""

import itertools
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ovd.torch
from harness import both_backends, wait_until

NUMBERS = itertools.count()


class Swish(torch.autograd.Function):
    """Saves other tensors than `plain` does, so a checkpoint would notice a change."""

    @staticmethod
    def forward(ctx, x, scale=1.0):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x / (1 + (-x).exp()) * scale

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        s = x.sigmoid()
        return dy * s * (1 + x * (1 - s)) * ctx.scale, None


class SwishWithSetup(Swish):
    """PyTorch gives such a function's defaults to setup_context."""

    @staticmethod
    def forward(x, scale=1.0):
        return x / (1 + (-x).exp()) * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, ctx.scale = inputs
        ctx.save_for_backward(x)


def fused(x, scale=1.0):
    return Swish.apply(x, scale)


def plain(x, scale=1.0):
    return x * x.sigmoid() * scale


@pytest.fixture
def shared_options():
    return {"first_call": "reference", "allow_slower": True, "audit": "0%"}


@pytest.fixture
def daemon(serving):
    return serving


@pytest.fixture
def name():
    return f"swish{next(NUMBERS)}"


def counts(name):
    return ovd.torch.stats(reset=True)[name]


def proven(name, x, kernel=fused, **options):
    guarded = ovd.torch.guard(kernel, plain, name=name, **options)
    assert ovd.torch.warm(lambda: guarded(x))
    assert counts(name)["leased"] == 1
    return guarded


def trials(daemon):
    return daemon.ovctl.json("status")["counters"]["trials"]


@both_backends
def test_the_reference_serves_until_the_trial_has_passed(daemon, name, device):
    guarded = ovd.torch.guard(fused, plain, name=name)
    x = torch.randn(100, 32, device=device)
    assert torch.equal(guarded(x), plain(x))
    assert counts(name)["reasons"] == {"pending": 1}
    assert ovd.torch.warm()
    before = trials(daemon)
    for rows in (100, 65, 128):
        x = torch.randn(rows, 32, device=device)
        assert torch.equal(guarded(x), fused(x))
    assert counts(name)["served_by"] == {name: 3}
    assert trials(daemon) == before
    assert sum(line.startswith(f"{name} ") for line in ovd.torch.choices()) == 1


@both_backends
def test_a_ban_stops_it_at_the_next_call(daemon, name, device):
    x = torch.randn(8, 32, device=device)
    guarded = proven(name, x)
    guarded(x)
    ban = daemon.ovctl.json("deny", "add", name)
    assert torch.equal(guarded(x), plain(x))
    assert counts(name)["served_by"] == {name: 1, "reference": 1}
    daemon.ovctl("deny", "rm", ban["id"] if isinstance(ban, dict) else ban[0]["id"])
    guarded(x)
    assert counts(name)["leased"] == 1


def test_calls_that_differ_are_not_served_by_each_other_s_proof(daemon, name):
    x = torch.randn(16, 32)
    guarded = proven(name, x)
    daemon.ovctl("deny", "add", name, "dtype=bf16")
    others = [
        lambda: guarded(x.bfloat16()),
        lambda: guarded(x.T.contiguous().T),
        lambda: guarded(torch.randn(16 * 32 + 1)[1:].view(16, 32)),
        lambda: guarded(x.clone().requires_grad_()),
        lambda: guarded(x, 2.0),
        lambda: torch.autocast("cpu")(guarded)(x),
    ]
    for call in others:
        guarded(x)
        call()
    assert counts(name)["reasons"] == {"operator": 1, "pending": len(others) - 1}
    assert ovd.torch.warm()


def test_a_number_that_keeps_changing_needs_few_trials(daemon, name):
    guarded = ovd.torch.guard(fused, plain, name=name)
    x, before = torch.randn(8, 32), trials(daemon)
    assert ovd.torch.warm(lambda: [guarded(x, 1 + step / 8) for step in range(50)])
    assert counts(name)["leased"] == 50
    assert trials(daemon) - before == 4


@both_backends
def test_an_exception_in_service_gives_the_reference_s_answer(daemon, name, device):
    def fussy(x):
        if x.max() == 12345:
            raise RuntimeError("not this one")
        return fused(x)

    x = torch.randn(8, 32, device=device)
    guarded = proven(name, x, fussy)
    x[0, 0] = 12345
    with pytest.warns(UserWarning, match="raised RuntimeError"):
        assert torch.equal(guarded(x), plain(x))
    guarded(x)
    assert counts(name)["reasons"] == {"launch_fault": 2}
    (denial,) = daemon.ovctl.json("deny", "list", "--override", name)
    assert "raised RuntimeError" in denial["detail"]
    assert "def fussy" in daemon.ovctl("deny", "repro", denial["id"]).stdout


@both_backends
def test_a_kernel_that_refuses_strided_gradients_is_given_none(daemon, name, device):
    class Strict(Swish):
        @staticmethod
        def backward(ctx, dy):
            assert dy.is_contiguous()
            return Swish.backward(ctx, dy)

    x = torch.randn(8, 32, device=device, requires_grad=True)
    guarded = proven(name, x, lambda x: Strict.apply(x, 1.0))
    gradients = [torch.autograd.grad(each(x).sum(), x) for each in (guarded, plain)]
    torch.testing.assert_close(*gradients)
    assert counts(name)["leased"] == 1


def train_step(guarded, x, reentrant, between=lambda: None):
    """Returns each output of the guard: those of the forward pass, and then the recomputed."""
    seen = []

    def layer(x):
        y = guarded(x * 1)
        seen.append(y.detach())
        return y.square()

    y = checkpoint(layer, checkpoint(layer, x, use_reentrant=reentrant), use_reentrant=reentrant)
    between()
    y.sum().backward()
    assert len(seen) == 4
    assert torch.equal(seen[0], seen[3])
    assert torch.equal(seen[1], seen[2])


@both_backends
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_keeps_the_code_of_its_forward_pass(daemon, name, device, reentrant):
    guarded = ovd.torch.guard(fused, plain, name=name)
    x = torch.randn(64, 64, device=device, requires_grad=True)
    assert not torch.equal(fused(x), plain(x))
    train_step(guarded, x, reentrant, between=ovd.torch.warm)
    assert counts(name)["reference"] == 4

    def is_served():
        train_step(guarded, x, reentrant)
        return counts(name)["leased"] == 4

    wait_until(is_served, "a step that the kernel serves")


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_ban_inside_a_checkpointed_step_loses_no_step(daemon, name, deterministic):
    guarded = ovd.torch.guard(fused, plain, name=name)
    x = torch.randn(64, 64, requires_grad=True)
    torch.use_deterministic_algorithms(deterministic)
    try:
        assert ovd.torch.warm(lambda: train_step(guarded, x, False))
        train_step(guarded, x, False, between=lambda: daemon.ovctl("deny", "add", name))
        assert counts(name)["leased"] == 8
        train_step(guarded, x, False)
        counts(name)
        train_step(guarded, x, False)
        assert counts(name)["reasons"] == {"operator": 4}
    finally:
        torch.use_deterministic_algorithms(False)


def test_threads_share_one_trial(daemon, name):
    guarded = ovd.torch.guard(fused, plain, name=name)
    x, before, results = torch.randn(8, 32), trials(daemon), []

    def work():
        results.extend(guarded(x) for _ in range(200))

    threads = [threading.Thread(target=work) for _ in range(4)]
    assert ovd.torch.warm(lambda: ([t.start() for t in threads], [t.join() for t in threads]))
    assert all(torch.equal(result, fused(x)) for result in results)
    assert (counts(name)["leased"], trials(daemon) - before) == (800, 1)


@pytest.mark.parametrize("function", [Swish, SwishWithSetup])
def test_an_autograd_function_is_applied_as_pytorch_would(daemon, name, function):
    x = torch.randn(8, 32, requires_grad=True)
    guarded = proven(name, x, function.apply)
    (expected,) = torch.autograd.grad(plain(x).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(guarded(x).sum(), x), (expected,))
    assert counts(name)["leased"] == 1

    escaped = []
    found = torch.func.grad(lambda x: escaped.append(x) or guarded(x).sum())(x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(guarded(escaped[0]), plain(x))


def test_transforms_and_tracing_get_the_reference(daemon, name):
    x = torch.randn(8, 32)
    guarded = proven(name, x)
    assert torch.equal(torch.func.vmap(guarded)(x), plain(x))
    assert guarded(x.to("meta")).shape == x.shape
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x: guarded(x))(x)
    assert torch.equal(graph(x), plain(x))
    assert counts(name)["reasons"] == {"unsupported": 3}


@pytest.mark.gpu
def test_a_graph_captures_a_proven_kernel(daemon, name):
    x, new = torch.randn(8, 32, device="cuda"), torch.randn(8, 48, device="cuda")
    guarded = proven(name, x)
    plain(new)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, other = guarded(x), guarded(new)
    x.normal_()
    graph.replay()
    assert torch.equal(y, fused(x))
    assert torch.equal(other, plain(new))
    assert counts(name)["served_by"] == {name: 1, "reference": 1}


def test_a_kernel_that_draws_random_numbers_is_an_error(daemon, name):
    guarded = ovd.torch.guard(lambda x: x + 1e-30 * torch.rand_like(x), lambda x: x + 0, name=name)
    with pytest.raises(ovd.torch.GuardError, match="random"):
        ovd.torch.warm(lambda: guarded(torch.ones(4, 4)))


def test_a_freeze_keeps_the_classes_in_use(daemon, name):
    x = torch.randn(100, 32)
    guarded = proven(name, x)
    ovd.torch.freeze()
    ovd.torch.warm(lambda: [guarded(x[:70]), guarded(x[:8])])
    assert counts(name)["served_by"] == {name: 1, "reference": 1}


def test_with_no_daemon_it_is_the_reference(use, name):
    guarded = ovd.torch.guard(fused, plain, name=name)
    x = torch.randn(64, 64)
    with pytest.warns(UserWarning, match="ovd serves no new shape"):
        assert all(torch.equal(guarded(x), plain(x)) for _ in range(3))
    assert counts(name)["reasons"] == {"no_daemon": 3}
    assert not ovd.torch.warm(lambda: guarded(x))
    assert not ovd.torch.warm()


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (fused, "fused"),
        (Swish.apply, "Swish"),
        (lambda x: x, "lambda"),
        (torch.nn.functional.rms_norm, "guarded.rms_norm"),
    ],
)
def test_the_default_name(kernel, expected):
    ovd.torch.guard(kernel, lambda *args: None)
    assert expected in ovd.torch.stats()


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reference": lambda x, y, z: x}, r"signature \(x, y, z\)"),
        ({"reference": lambda: None}, r"signature \(\)"),
        ({"reference": lambda x, lock=LOCK: x}, "lock"),
        ({"reference": None}, "needs a reference"),
        ({"reference": 3}, "expected a function"),
        ({"name": "two words"}, "two words"),
        ({"name": "rms_norm"}, "ovd's own"),
        ({"tolerance": -1}, "tolerance"),
        ({"tokens": 0}, "tokens"),
    ],
)
def test_wrong_use_is_an_error_at_guard(arguments, message):
    with pytest.raises((ovd.torch.GuardError, TypeError), match=message):
        ovd.torch.guard(fused, **{"reference": plain, **arguments})


def test_wrong_arguments_are_an_error_at_the_call(use):
    guarded = ovd.torch.guard(fused, lambda x: x)
    with pytest.raises(TypeError, match="scale is of type lock"):
        guarded(torch.ones(2), LOCK)
    with pytest.raises(TypeError, match=r"reference has the signature \(x\)"):
        guarded(torch.ones(2), 2.0)
