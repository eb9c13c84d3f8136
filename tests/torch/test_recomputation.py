"""A recomputation gives the bits of its forward pass, whenever a lease arrives."""

import functools
import threading
import time
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import ovd.torch
from harness import FAULTY, both_backends, wait_until
from harness.shim import counts

pytestmark = pytest.mark.filterwarnings("ignore:.*(no new shape|None of the inputs)")
ROWS, N = 64, 520


def reentrant(layer):
    return functools.partial(checkpoint, layer, use_reentrant=True)


def with_hooks(layer):
    return functools.partial(checkpoint, layer, use_reentrant=False)


def compiled(layer):
    torch.compiler.reset()
    return torch.compile(lambda *args: layer(*args), fullgraph=True, backend="aot_eager")


CHECKPOINTS = {
    "reentrant": reentrant,
    "hooks": with_hooks,
    "hooks-in-reentrant": lambda layer: reentrant(with_hooks(layer)),
    "reentrant-in-reentrant": lambda layer: reentrant(reentrant(layer)),
    "reentrant-in-hooks": lambda layer: with_hooks(reentrant(layer)),
    "in-a-compiled-graph": lambda layer: compiled(with_hooks(layer)),
    "hooks-around-a-compiled-graph": lambda layer: with_hooks(compiled(layer)),
    "reentrant-around-a-compiled-graph": lambda layer: reentrant(compiled(layer)),
}
both_kinds = pytest.mark.parametrize("kind", ["reentrant", "hooks"])


class Pass:
    """A forward pass that multiplies a norm by ones. Their gradient is the recomputed norm."""

    def __init__(self, layer, device):
        self.x = torch.randn(ROWS, N, device=device)
        self.ones = torch.ones_like(self.x, requires_grad=True)
        self.out = layer(self.x, self.ones)

    def repeats(self):
        self.out.backward(torch.ones_like(self.out))
        return torch.equal(self.ones.grad, self.out)


def times_ones(norm):
    return lambda x, ones: norm(x) * ones


def hooked_norm(x):
    return F.rms_norm(x, (N,), eps=1e-6)


def patched_norm(device):
    module = LlamaRMSNorm(N).to(device).requires_grad_(False)
    assert ovd.torch.patch(module).patched
    return module


@pytest.fixture
def shared_options():
    return {"first_call": "reference", "allow_slower": True}


@pytest.fixture
def withheld(serving):
    """The file's daemon, which leases nothing until its `use` is changed."""
    serving.change(use="reference")
    ovd.torch.enable()
    return serving


@pytest.fixture
def granting(withheld, device):
    withheld.change(use="auto")
    assert ovd.torch.warm(lambda: hooked_norm(torch.ones(ROWS, N, device=device)))
    counts()
    return withheld


def assert_old_pass_repeats(layer, device, bring_lease):
    """And that the next step is served, with other bits, and repeats too."""
    old = Pass(layer, device)
    assert "leased" not in counts()
    bring_lease()
    torch.manual_seed(0)
    new = Pass(layer, device)
    assert counts().keys() == {"leased"}
    assert torch.equal(new.x, old.x)
    assert not torch.equal(new.out, old.out)
    assert old.repeats()
    assert "leased" not in counts()
    assert new.repeats()
    assert counts().keys() == {"leased"}


@both_backends
@pytest.mark.parametrize(
    ("kind", "way"),
    [(kind, "function") for kind in CHECKPOINTS]
    # A compiled module runs its own code.
    + [(kind, "module") for kind in CHECKPOINTS if "compiled" not in kind],
)
def test_a_lease_that_comes_between_the_passes_waits(withheld, device, kind, way):
    norm = ovd.torch.rms_norm if way == "function" else patched_norm(device)

    def bring_lease():
        withheld.change(use="auto")
        assert ovd.torch.warm()

    torch.manual_seed(0)
    assert_old_pass_repeats(CHECKPOINTS[kind](times_ones(norm)), device, bring_lease)


@both_backends
@both_kinds
@pytest.mark.parametrize("before", ["pending", "no_daemon"])
def test_so_does_one_from_a_first_trial(use, make_daemon, device, kind, before):
    daemon = use(make_daemon(first_call="reference", allow_slower=True))
    ovd.torch.enable()
    if before == "pending":
        daemon.start()

    def bring_lease():
        assert daemon.process or daemon.start()
        assert ovd.torch.warm()

    assert_old_pass_repeats(CHECKPOINTS[kind](times_ones(hooked_norm)), device, bring_lease)


@both_backends
@both_kinds
def test_a_lease_that_comes_within_a_checkpoint_waits_too(withheld, device, kind):
    def layer(x, ones):
        first = hooked_norm(x)
        withheld.change(use="auto")
        assert ovd.torch.warm()
        return (first + hooked_norm(x)) * ones

    assert Pass(CHECKPOINTS[kind](layer), device).repeats()
    assert counts() == {"stock": 4, "policy": 4}


@both_backends
@pytest.mark.parametrize("kind", ["reentrant", "hooks", "in-a-compiled-graph"])
def test_a_job_that_only_trains_takes_its_lease_at_a_later_step(use, start_daemon, device, kind):
    use(start_daemon(first_call="reference", allow_slower=True))
    layer = CHECKPOINTS[kind](times_ones(ovd.torch.rms_norm))

    def step_is_served():
        assert Pass(layer, device).repeats()
        routes = counts().keys() & {"stock", "leased"}
        assert len(routes) == 1
        return routes == {"leased"}

    assert not step_is_served()
    wait_until(step_is_served, "a step to be served")


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return ovd.torch.rms_norm(x)


@both_backends
@pytest.mark.parametrize("job", ["inference in a Function", "compiled", "offloaded"])
def test_so_does_one_whose_backward_pass_makes_no_call(use, start_daemon, device, job):
    use(start_daemon(first_call="reference", allow_slower=True))
    x, head = torch.randn(ROWS, N, device=device), torch.ones(N, device=device, requires_grad=True)
    layer = times_ones(ovd.torch.rms_norm)
    graph = compiled(layer)

    def step_is_served():
        if job == "compiled":
            graph(x, head).sum().backward()
        elif job == "offloaded":
            with torch.autograd.graph.save_on_cpu():
                out = layer(x, head)
            out.sum().backward()
        else:
            Norm.apply(x)
        return "leased" in counts()

    assert not step_is_served()
    wait_until(step_is_served, "a step to be served")


@both_backends
@both_kinds
def test_a_lease_for_the_backward_pass_alone_is_taken_too(use, start_daemon, device, kind):
    rule = {"match": {"op": "grouped_gemm", "form": "k"}, "use": "reference"}
    daemon = use(start_daemon(rules=[rule], first_call="wait"))
    a = torch.randn(16, 16, device=device, dtype=torch.bfloat16)
    b = torch.randn(2, 16, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    offs = torch.tensor([8, 16], device=device, dtype=torch.int32)

    def is_refused():
        CHECKPOINTS[kind](ovd.torch.grouped_gemm)(a, b, offs).mul(2).sum().backward()
        return "policy" in ovd.torch.stats(reset=True)["grouped_gemm"]["reasons"]

    assert is_refused()
    daemon.change(rules=[])
    wait_until(lambda: not is_refused(), "the gradient to follow the policy")


@both_backends
@both_kinds
def test_compiling_within_a_checkpoint_does_not_end_its_step(withheld, device, kind):
    double = compiled(lambda x: 2 * x)

    def layer(x, ones):
        first = hooked_norm(x)
        withheld.change(use="auto", first_call="wait")
        # The shim looks for the end of a step only so often.
        time.sleep(0.2)
        return (first + double(hooked_norm(x)) + hooked_norm(x)) * ones

    try:
        assert Pass(CHECKPOINTS[kind](layer), device).repeats()
    finally:
        withheld.change(first_call="reference")
    assert counts() == {"stock": 6, "policy": 6}


@both_backends
def test_nor_does_another_threads_backward_pass(withheld, device):
    def train_apart():
        ovd.torch.rms_norm(torch.ones(4, 32, device=device, requires_grad=True)).sum().backward()

    def layer(x, ones):
        first = hooked_norm(x)
        if not torch.is_grad_enabled():
            withheld.change(use="auto")
            assert ovd.torch.warm()
            thread = threading.Thread(target=train_apart)
            thread.start()
            thread.join()
        return (first + hooked_norm(x)) * ones

    assert Pass(reentrant(layer), device).repeats()


@both_backends
def test_nor_does_a_pass_over_one_of_its_two_outputs(withheld, device):
    def layer(x, *factors):
        y = hooked_norm(x)
        return [y * ones for ones in factors]

    x = torch.randn(ROWS, N, device=device)
    factors = [torch.ones_like(x, requires_grad=True) for _ in range(2)]
    outputs = with_hooks(layer)(x, *factors)
    for out, ones in zip(outputs, factors, strict=True):
        out.backward(torch.ones_like(out))
        assert torch.equal(ones.grad, out)
        withheld.change(use="auto")
        layer = with_hooks(times_ones(hooked_norm))
        wait_until(lambda run=layer: Pass(run, device) and "leased" in counts(), "a served step")


@both_backends
@both_kinds
def test_a_part_in_inference_mode_repeats(withheld, device, kind):
    def layer(x, ones):
        with torch.inference_mode():
            y = hooked_norm(x)
        return y.clone() * ones

    def bring_lease():
        withheld.change(use="auto")
        assert ovd.torch.warm()

    torch.manual_seed(0)
    assert_old_pass_repeats(CHECKPOINTS[kind](layer), device, bring_lease)


@both_backends
def test_an_input_that_comes_back_in_another_layout_repeats(withheld, device):
    x = torch.randn(8, 8, N, device=device).transpose(0, 1)
    ones = torch.ones(8, 8, N, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        out = with_hooks(times_ones(ovd.torch.rms_norm))(x, ones)
    withheld.change(use="auto")
    assert ovd.torch.warm(lambda: ovd.torch.rms_norm(x.contiguous()))
    out.backward(torch.ones_like(out))
    assert torch.equal(ones.grad, out)


@both_backends
@both_kinds
def test_passes_that_overlap_as_in_a_pipeline_each_repeat(granting, device, kind):
    layer = CHECKPOINTS[kind](lambda x, ones: (hooked_norm(x) * ones).view(ROWS, N) * 1)
    in_flight = [Pass(layer, device)]
    for turn in range(8):
        granting.change(use="auto" if turn % 2 else "reference")
        if turn % 3 == 0:
            hooked_norm(in_flight[0].x)
        in_flight.append(Pass(layer, device))
        assert in_flight.pop(0).repeats()
    assert in_flight[0].repeats()
    assert counts().keys() >= {"stock", "leased"}


@both_backends
@both_kinds
def test_each_threads_pass_repeats(withheld, device, kind):
    layer, passes = CHECKPOINTS[kind](times_ones(hooked_norm)), []
    for use in ("reference", "auto", "reference"):
        withheld.change(use=use, first_call="wait")
        thread = threading.Thread(target=lambda: passes.append(Pass(layer, device)))
        thread.start()
        thread.join()
    withheld.change(first_call="reference")
    assert counts() == {"stock": 2, "policy": 2, "leased": 1}
    assert [each.repeats() for each in passes] == [True] * 3


@both_backends
@both_kinds
@pytest.mark.parametrize("change", ["policy", "restart", "another denial", "no daemon"])
def test_nothing_but_a_denial_takes_a_kernel_from_a_pass(granting, device, kind, change):
    served = Pass(CHECKPOINTS[kind](times_ones(hooked_norm)), device)
    if change == "policy":
        granting.change(use="reference")
    elif change == "restart":
        granting.restart()
    elif change == "another denial":
        granting.ovctl("deny", "add", granting.shipped, "n=3")
    else:
        granting.kill()
    with warnings.catch_warnings(record=True) as told:
        assert served.repeats()
    assert not told
    assert counts() == {"leased": 2}
    assert granting.process or granting.start()


@pytest.mark.parametrize("run", ["leased", "isolated"])
def test_a_better_override_waits_too(use, make_daemon, run):
    daemon = make_daemon(first_call="wait", allow_slower=True, run=run, use=["rms_norm.host"])
    daemon.overrides.append(FAULTY / "fault.host")
    use(daemon.start())
    served = Pass(with_hooks(times_ones(ovd.torch.rms_norm)), "cpu")
    daemon.change(use=["fault.host", "rms_norm.host"])
    ovd.torch.rms_norm(served.x)
    assert served.repeats()
    assert ovd.torch.stats()["rms_norm"]["served_by"] == {"rms_norm.host": 2, "fault.host": 1}


@both_backends
@both_kinds
@pytest.mark.parametrize("use_then", ["auto", "reference"])
def test_a_denial_takes_it_and_the_job_is_told(granting, device, kind, use_then):
    norm = patched_norm(device)
    assert ovd.torch.warm(lambda: norm(torch.ones(ROWS, N, device=device)))
    counts()
    served = Pass(CHECKPOINTS[kind](times_ones(norm)), device)
    granting.change(use=use_then)
    denial = granting.ovctl.json("deny", "add", granting.shipped)
    try:
        with pytest.warns(UserWarning, match="recomputation .* may not give the same bits"):
            served.repeats()
    finally:
        granting.ovctl("deny", "rm", denial["id"])
    assert counts().items() >= {"leased": 1, "stock": 1}.items()
    torch.testing.assert_close(served.ones.grad, served.out)
