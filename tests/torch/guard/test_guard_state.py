"""Functions that change what they hold, as a batch norm does: in trials, audits and graphs."""

import collections
import itertools
import sys
import threading

import numpy
import pytest
import torch
from test_guard_repro import run, runner  # noqa: F401
from test_guard_trial import assert_fails, assert_passes, hold, randn, seed  # noqa: F401
from torch import nn

import ovd.torch
from harness import both_backends
from ovd.torch._guard.functions import sending
from ovd.torch._guard.records import Options, Pair

NUMBERS = itertools.count()


class Norm(nn.BatchNorm1d):
    def __init__(self, flaw="", **options):
        super().__init__(16, **options)
        self.flaw = flaw

    def kernel(self, x):
        variance, mean = torch.var_mean(x.float(), 0, correction=0)
        with torch.no_grad():
            momentum = 0.01 if self.flaw == "momentum" else self.momentum
            unbiased = variance * len(x) / (len(x) - (self.flaw != "biased"))
            self.running_var.lerp_(unbiased, momentum)
            if self.flaw == "forgets":
                self.running_mean.zero_()
            self.running_mean.lerp_(mean, momentum * (self.flaw != "no update"))
            self.num_batches_tracked += self.flaw != "no count"
        y = ((x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias).to(x.dtype)
        if self.flaw == "weight":
            self.weight.data.fill_(2)
        return y


class Total(nn.Module):
    """Puts a new tensor in the old one's place."""

    def __init__(self, flaw="", start=0.0):
        super().__init__()
        self.flaw, self.total = flaw, None if start is None else torch.full((16,), start)

    def forward(self, x):
        part = x.detach().sum(0)
        self.total = part if self.total is None else self.total + part.to(self.total.device)
        return x * 2

    def kernel(self, x):
        part = x.detach().flip(0).sum(0) * (2 if self.flaw == "twice" else 1)
        if self.total is None or self.flaw == "forgets":
            self.total = None if self.flaw == "no update" else part
        else:
            self.total += part.to(self.total.device)
        return x + x


class Cache:
    """Of keys, with a position that is a Python number."""

    def __init__(self, flaw=""):
        self.flaw, self.keys, self.length = flaw, torch.zeros(512, 16), 3

    def __call__(self, x):
        self.keys[self.length : self.length + len(x)] = x.detach()
        self.length += len(x)
        return x * 2

    def kernel(self, x):
        self.keys.narrow(0, self.length + (self.flaw == "shifted"), len(x)).copy_(x.detach())
        self.length += len(x) * (self.flaw != "position")
        return x + x


class Router:
    """Leaves a loss, and a number, for the job to read."""

    def __init__(self, flaw=""):
        self.flaw, self.losses = flaw, []

    def __call__(self, x):
        self.losses.append(x.square().mean())
        self.peak = x.abs().max().item()
        return x * 2

    def kernel(self, x):
        loss = (x * x).sum() / x.numel()
        self.losses += [] if self.flaw == "no loss" else [loss]
        if self.flaw == "detached":
            self.losses[-1] = loss.detach()
        self.peak = (x.min() if self.flaw == "number" else x.abs().max()).item()
        return x + x


class GradientPeak(nn.Module):
    """Changes its state in the backward pass."""

    def __init__(self, flaw=""):
        super().__init__()
        self.flaw, self.peak = flaw, torch.zeros(())

    def scale(self, x, factor):
        def note(gradient):
            self.peak.copy_(gradient.abs().max() * factor)

        y = x * 2
        if y.requires_grad:
            y.register_hook(note)
        return y

    def forward(self, x):
        return self.scale(x, 1)

    def kernel(self, x):
        return self.scale(x, 2 if self.flaw else 1)


class Tallies:
    """Has its state in other things than plain tensors."""

    def __init__(self, flaw=""):
        self.flaw, self.rows, self.sums = flaw, collections.Counter(), numpy.zeros(16)
        self.weight, self.last = torch.ones(16), torch.zeros(16, dtype=torch.float8_e4m3fn)
        self.weight.main_grad = torch.zeros(16)

    def __call__(self, x, flaw=""):
        self.rows["all"] += len(x)
        self.sums += x.detach().sum(0).numpy() * (flaw != "array")
        self.weight.main_grad.add_(x.detach().sum(0) * (flaw != "attribute"))
        self.last.copy_(x.detach()[0])
        return x * self.weight

    def kernel(self, x):
        return self(x, self.flaw)


class Rare(nn.Module):
    """Makes updates that a trial does not meet."""

    def __init__(self):
        super().__init__()
        self.steps, self.log = torch.ones(()), []
        self.mean, self.bias = torch.zeros(16), nn.Parameter(torch.zeros(16))

    def forward(self, x):
        self.steps += 1
        if self.steps == 5:
            self.log.append(1)
            self.mean.add_(x.detach().mean(0))
        if self.steps == 6:
            self.bias.data.add_(1)
        return x * 2

    kernel = forward


class NewData(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x):
        self.mean.data = self.mean + x.detach().mean(0)
        return x * 2

    kernel = forward


class Queue:
    def __init__(self):
        self.scales = [float(each) for each in range(1, 40)]

    def __call__(self, x):
        return x * self.scales.pop()

    kernel = __call__


def sent(kernel, reference):
    """The functions as a worker gets them."""
    pair = sending.loads(sending.dumps(Pair("kernel", kernel, reference, Options())))
    return pair.kernel, pair.reference


def hold_sent(kernel, reference, x=None):
    return hold(*sent(kernel, reference), randn(8, 16, grad=True) if x is None else x)


def no_total_yet():
    return Total(start=None)


MAKERS = [Norm, Total, no_total_yet, Cache, Router, GradientPeak, Tallies, NewData]


@pytest.mark.parametrize("make", MAKERS)
def test_right_updates_pass(make, run):  # noqa: F811
    holder = make()
    verdict = assert_passes(hold_sent(holder.kernel, holder))
    assert verdict.notes["held"]["compared"]
    assert verdict.most_tokens == 8 > verdict.least_tokens
    if verdict.script:
        assert "held" not in run(verdict.script)[1]


@both_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_batch_norm_on_each_device(device, dtype):
    x = randn(64, 16, dtype=dtype, grad=True, device=device)
    right, wrong = Norm(device=device), Norm("momentum", device=device)
    assert_passes(hold_sent(right.kernel, right, x))
    assert_fails(hold_sent(wrong.kernel, wrong, x), "wrong_result", "held variable running_")


@pytest.mark.parametrize(
    ("holder", "text"),
    [
        (Norm("biased"), "running_var"),
        (Norm("no update"), "running_mean"),
        (Norm("forgets"), "after an earlier call"),
        (Norm("no count"), "num_batches_tracked"),
        (Total("forgets"), "after an earlier call"),
        (Total("forgets", None), "after an earlier call"),
        (Total("no update", None), "total is missing"),
        (Total("twice", 1e9), "with held sums at zero"),
        (Cache("shifted"), "keys"),
        (Cache("position"), "after an earlier call"),
        (Router("no loss"), "losses[0] is missing"),
        (Router("detached"), "losses[0] does not require grad"),
        (Router("number"), "peak"),
        (Tallies("array"), "sums"),
        (Tallies("attribute"), "weight.main_grad"),
        (GradientPeak("twice"), "peak after the backward pass"),
    ],
    ids=lambda each: getattr(each, "flaw", ""),
)
def test_wrong_updates_are_denied(holder, text, run):  # noqa: F811
    verdict = hold_sent(holder.kernel, holder)
    assert_fails(verdict, "wrong_result", text)
    status, output = run(verdict.script)
    assert (status, "FAILED" in output) == (1, True), output


def test_a_kernel_must_not_change_what_the_reference_only_reads(run):  # noqa: F811
    norm = Norm("weight")
    verdict = hold_sent(norm.kernel, norm)
    assert_fails(verdict, "stray_write", "the held tensor weight")
    assert "FAILED: the held variable weight" in run(verdict.script)[1]


def test_a_kernel_must_not_spoil_the_reference_s_cache():
    tables = {}

    def reference(x):
        return x + tables.setdefault("ones", torch.ones(16))

    def kernel(x):
        y = reference(x)
        tables["ones"].mul_(2)
        return y

    assert_fails(hold_sent(kernel, reference), "stray_write", "tables.ones")


def test_a_kernel_must_not_keep_its_own_copy_of_the_state():
    assert_fails(hold_sent(Norm().kernel, Norm()), "wrong_result", "the held variable")


def test_state_that_is_set_from_the_first_batch():
    class Centre:
        def __init__(self, factor):
            self.factor, self.mean, self.is_set = factor, torch.zeros(16), False

        def __call__(self, x, factor=1):
            if not self.is_set:
                self.mean.copy_(x.detach().mean(0) * factor)
                self.is_set = True
            return x - self.mean

        def kernel(self, x):
            return self(x, self.factor)

    right, wrong = Centre(1), Centre(2)
    assert_passes(hold_sent(right.kernel, right))
    assert hold_sent(wrong.kernel, wrong).reason == "wrong_result"


def test_functions_share_in_a_worker_what_they_share_in_the_job(tmp_path, monkeypatch):
    total, sums = 0.0, torch.zeros(2, 16)
    row = sums[1]

    def reference(x):
        nonlocal total
        total, sums[1] = total + x.detach().sum(), sums[1] + x.detach().sum(0)
        return x * 2

    def kernel(x):
        nonlocal total
        total = total + x.detach().sum()
        row.add_(x.detach().sum(0))
        return x + x

    assert assert_passes(hold_sent(kernel, reference)).notes["held"]["names"] == ["sums", "total"]
    source = "import torch\nnorm = torch.nn.BatchNorm1d(16)\ndef kernel(x): return norm(x)"
    (tmp_path / "holds_norm.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        module = __import__("holds_norm")
        assert_passes(hold_sent(module.kernel, module.norm))
    finally:
        del sys.modules["holds_norm"]


def test_caches_workspaces_and_counters_are_no_state():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.workspace = nn.BatchNorm1d(16).eval(), torch.empty(64, 16)
            self.table, self.rows = None, 0

        def forward(self, x):
            if len(x) > self.rows:
                self.table, self.rows = torch.arange(len(x))[:, None] / 4, len(x)
            return self.norm(x) + self.table[: len(x)]

        def kernel(self, x):
            steps = torch.arange(len(x))[:, None].expand(x.shape)
            return self.norm(x) + self.workspace[: len(x)].copy_(steps / 4)

    layer, buffer, calls = Layer(), torch.empty(64, 16), []

    def reference(x):
        calls.append(len(x))
        return layer(x) + 0 * buffer[: len(x)].copy_(x.detach())

    assert assert_passes(hold_sent(layer.kernel, reference)).notes["held"]["names"] == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16, momentum=None)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
        lambda: nn.utils.weight_norm(nn.Linear(16, 16)).requires_grad_(False),
        lambda: nn.GRUCell(16, 16),
    ],
    ids=["batch norm", "spectral norm", "weight norm", "stateless"],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pytorch_s_own_modules_pass(make):
    module = make()
    assert_passes(hold(module, module, randn(8, 16, grad=True)))


# ---- In service ----


@pytest.fixture
def name():
    return f"state{next(NUMBERS)}"


@pytest.fixture
def shared_options():
    return {"first_call": "wait", "allow_slower": True, "audit": "100%"}


def state_of(holder):
    found = holder.state_dict() if isinstance(holder, nn.Module) else {}
    return found | {k: v for k, v in vars(holder).items() if k[0] != "_" and k != "flaw"}


def train(function, batches):
    for x in batches:
        x = x.clone().requires_grad_()
        function(x).square().sum().backward()
    return x.grad


@pytest.mark.parametrize("make", [*MAKERS, Rare, Queue])
def test_audits_leave_no_trace(serving, name, make):
    holder, plain, batches = make(), make(), randn(6, 8, 16)
    guarded = ovd.torch.guard(holder.kernel, holder, name=name)
    torch.testing.assert_close(train(guarded, batches), train(plain.kernel, batches))
    assert ovd.torch.stats()[name]["leased"] == 6
    torch.testing.assert_close(state_of(holder), state_of(plain), rtol=0, atol=0)


class Late(Total):
    """Is wrong on values that a trial does not have."""

    def kernel(self, x):
        y = super().kernel(x)
        self.total = self.total + (x[0, 0] == 77) * 100
        return y


@both_backends
def test_an_audit_finds_and_mends_a_wrong_update(serving, name, device):
    holder, plain, batches = Late(), Total(), randn(4, 8, 16, device=device)
    holder.total, batches[2:, 0, 0] = holder.total.to(device), 77
    guarded = ovd.torch.guard(holder.kernel, holder, name=name)
    with pytest.warns(UserWarning, match="in an audit"):
        train(guarded, batches)
    train(plain, batches)
    torch.testing.assert_close(holder.total.cpu(), plain.total)
    assert ovd.torch.stats()[name]["reference"] == 1


def test_an_audit_spares_what_the_backward_pass_has_saved(serving, name):
    scale = torch.ones(16)

    def kernel(x):
        return x * scale.mul_(0.5)

    x = randn(8, 16, grad=True)
    ovd.torch.guard(kernel, kernel, name=name)(x).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 0.5))


def test_state_that_threads_share_is_not_put_back(serving, name):
    holder, x = Late(), randn(8, 16)
    guarded = ovd.torch.guard(holder.kernel, holder, name=name)
    guarded(x)
    x[0, 0] = 77
    thread = threading.Thread(target=guarded, args=(x,))
    thread.start()
    thread.join()
    assert ovd.torch.stats()[name]["leased"] == 2
    assert not [each for each in serving.ovctl.json("deny", "list") if name in str(each)]


def test_an_exception_reaches_the_job_if_the_state_may_be_spoilt(serving, name):
    holder, x = Total(), randn(8, 16)

    def kernel(x):
        y = holder.kernel(x)
        assert x[0, 0] != 77
        return y

    guarded = ovd.torch.guard(kernel, holder, name=name)
    guarded(x)
    x[0, 0] = 77
    with pytest.raises(AssertionError):
        guarded(x)


@pytest.mark.parametrize("make", [Norm, Total, Cache, NewData])
def test_compiling_changes_the_state_only_as_calls_do(serving, name, make):
    holder, plain, batches = make(), make(), randn(3, 8, 16)
    guarded = ovd.torch.guard(holder.kernel, holder, name=name)

    def unused_twice(function, x):
        function(x), function(x)
        return x * 2

    train(torch.compile(lambda x: unused_twice(guarded, x), backend="aot_eager"), batches)
    train(lambda x: unused_twice(plain, x), batches)
    torch.testing.assert_close(state_of(holder), state_of(plain))


def test_compiling_takes_nothing_from_a_list(use, name):
    queue, x = Queue(), randn(8, 16)
    guarded = ovd.torch.guard(queue.kernel, queue, name=name)
    assert torch.equal(torch.compile(guarded, backend="aot_eager")(x), x * 39)
    assert len(queue.scales) == 38


def test_a_lazy_module_can_be_compiled(use, name):
    module, x = nn.LazyLinear(4), randn(8, 16)
    compiled = torch.compile(ovd.torch.guard(module, module, name=name), backend="aot_eager")
    torch.testing.assert_close(compiled(x), module(x))
