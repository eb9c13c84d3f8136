"""An experts module is switched only if ovd agrees with its own code, and the job cannot tell."""

import contextlib
import copy
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn
from torch.nn.utils import parametrize
from transformers.integrations import moe

import ovd.torch
from harness import both_backends
from harness.shim import assert_near, capture, counts, is_hopper
from harness.shim_experts import (
    BF16,
    DEFAULT,
    EXPERTS,
    F16,
    F32,
    INNER,
    WIDTH,
    chosen,
    inputs,
    skip_unless_compiled_by_ovd,
    step,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*no new shape", "ignore:ovd leaves")

RESULTS = "its own code gives other results than ovd's"
GRADIENTS = "its own code gives other gradients than ovd's"


@pytest.fixture(autouse=True)
def _registered():
    ovd.torch.register_experts()


def plant(change=lambda at: at.rows, choice="ovd", experts=EXPERTS, width=WIDTH, **members):
    """A module of a new class, whose own code passes each expert's rows through `change`."""

    @moe.use_experts_implementation
    class Planted(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.hidden_dim, self.act_fn = experts, width, nn.SiLU()
            self.gate_up_proj = nn.Parameter(torch.randn(experts, 2 * INNER, width) / 8)
            self.down_proj = nn.Parameter(torch.randn(experts, width, INNER) / 8)
            for name, value in members.items():
                setattr(self, name, copy.deepcopy(value))

        def forward(self, x, index, weights):
            out = torch.zeros_like(x)
            for expert in range(self.num_experts):
                rows = self._apply_gate(x @ self.gate_up_proj[expert].T) @ self.down_proj[expert].T
                share = (weights * (index == expert)).sum(1, keepdim=True)
                at = Place(self, rows, expert, x, index, weights, share)
                out = out + share * change(at)
            return out

    return Planted(SimpleNamespace(_experts_implementation=choice, gain=1.0))


class Place:
    def __init__(self, module, rows, expert, x, index, weights, share):
        self.module, self.rows, self.expert, self.x = module, rows, expert, x
        self.index, self.weights, self.share = index, weights, share


def scaled(at):
    return at.rows * at.module.scale


def hooked_gradient(at):
    if at.rows.requires_grad:
        at.rows.register_hook(lambda gradient: gradient / 2)
    return at.rows


def over_capacity(at):
    return at.rows * ((at.index == at.expert).any(1).cumsum(0) <= 128)[:, None]


PLANTS = {
    "scale": (scaled, {"scale": 1.001}, RESULTS),
    "learnt scale of one": (scaled, {"scale": nn.Parameter(torch.ones(WIDTH))}, RESULTS),
    "tensor attribute of one": (scaled, {"scale": torch.ones(())}, RESULTS),
    "bias of zero": (
        lambda at: at.rows + at.module.shift[at.expert],
        {"shift": nn.Parameter(torch.zeros(EXPERTS, WIDTH))},
        RESULTS,
    ),
    "norm": (lambda at: at.module.norm(at.rows), {"norm": nn.RMSNorm(WIDTH)}, RESULTS),
    "far limit": (lambda at: at.rows.clamp(max=65504), {}, RESULTS),
    "soft cap": (lambda at: (at.rows / 1e4).tanh() * 1e4, {}, RESULTS),
    "in training": (lambda at: at.rows * (1 + at.module.training), {}, RESULTS),
    "in evaluation": (lambda at: at.rows * (2 - at.module.training), {}, RESULTS),
    "without gradients": (lambda at: at.rows * (2 - torch.is_grad_enabled()), {}, RESULTS),
    "in f16": (lambda at: at.rows * (1 + (at.x.dtype == F16)), {}, RESULTS),
    "when wide": (lambda at: at.rows * (1 + (at.module.hidden_dim >= WIDTH)), {}, RESULTS),
    "one expert": (lambda at: at.x if at.expert == 4 else at.rows, {}, RESULTS),
    "renormalised": (lambda at: at.rows / at.weights.sum(1, keepdim=True), {}, RESULTS),
    "small weights dropped": (lambda at: at.rows * (at.share.abs() > 1e-3), {}, RESULTS),
    "capacity": (over_capacity, {}, RESULTS),
    "index past the last": (
        lambda at: at.rows + at.x * (at.index == EXPERTS).any(1, keepdim=True),
        {},
        RESULTS,
    ),
    "half the gradient": (lambda at: (at.rows + at.rows.detach()) / 2, {}, GRADIENTS),
    "gradient hook": (hooked_gradient, {}, "it puts a hook on a gradient"),
    "dropout": (
        lambda at: F.dropout(at.rows, 1e-9, at.module.training),
        {},
        "it draws random numbers",
    ),
    "table": (
        lambda at: at.rows * at.module.enabled[at.expert],
        {"enabled": torch.ones(EXPERTS, dtype=torch.bool)},
        "it holds enabled, a tensor of torch.bool",
    ),
}


def products(module, given):
    ovd.torch.stats(reset=True)
    module(*given[:3])
    return counts("grouped_gemm").get("stock", 0)


def assert_own_numbers(results, module, given):
    for got, wanted in zip(results, step(chosen(module, "eager"), *given), strict=False):
        assert_near(got, wanted, slack=3)


@both_backends
@pytest.mark.parametrize("name", PLANTS)
def test_a_behaviour_that_ovd_lacks_is_found(use, device, name):
    change, members, reason = PLANTS[name]
    module, given = plant(change, DEFAULT, **members).to(device), inputs(device, F32)
    assert ovd.torch.patch(module).experts_left == {"": reason}
    assert module.config._experts_implementation == DEFAULT

    module.config._experts_implementation = "ovd"
    assert_own_numbers(step(module, *given), module, given)
    assert counts("grouped_gemm") == {}


@pytest.mark.parametrize(
    ("change", "members"),
    [
        (scaled, {"scale": 1.0}),
        (lambda at: at.rows, {"unused": nn.Linear(3, 3), "names": ["a"], "thing": object()}),
        (lambda at: at.rows.view(-1, at.module.hidden_dim), {}),
        (lambda at: at.module.drop(at.rows), {"drop": nn.Dropout(0.0)}),
    ],
    ids=["scale of one", "unused", "uses its width", "no dropout"],
)
def test_an_attribute_that_changes_nothing_is_no_obstacle(use, change, members):
    module, given = plant(change, **members), inputs("cpu", F32)
    assert ovd.torch.patch(module).experts == [""]
    assert products(module, given) == 2


def test_a_module_chosen_by_name_is_left_with_a_warning(use):
    with pytest.warns(UserWarning, match="ovd leaves Planted to transformers: it holds mask"):
        plant(mask=torch.ones(2, dtype=torch.int8))(*inputs("cpu", F32)[:3])


def test_what_only_transformers_default_does_is_found(use, monkeypatch):
    stock = moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"]
    table = moe.ExpertsInterface._global_mapping
    monkeypatch.setitem(table, "grouped_mm", lambda *args: stock(*args) * args[0].gain)
    reason = "transformers' grouped_mm gives other results than ovd's"
    assert ovd.torch.patch(plant(choice="grouped_mm", gain=2)).experts_left == {"": reason}


@pytest.mark.parametrize("decorated", [False, True])
def test_a_subclass_keeps_its_forward(use, decorated):
    module, given = plant(), inputs("cpu", F32)

    class Subclass(type(module)):
        def forward(self, x, index, weights):
            return super().forward(x, index, weights) + x

    module.__class__ = moe.use_experts_implementation(Subclass) if decorated else Subclass
    reason = RESULTS if decorated else "a subclass has replaced its forward"
    assert ovd.torch.patch(module).experts_left == {"": reason}
    assert_own_numbers(step(module, *given), module, given)


def test_one_layer_can_be_left_while_another_is_switched(use):
    good, bad = plant(choice=DEFAULT), plant(scaled, scale=2.0)
    bad.config = good.config = Config()
    given = inputs("cpu", F32)
    before = bad(*given[:3])
    report = ovd.torch.patch(nn.ModuleDict({"good": good, "bad": bad}))
    assert (report.experts, report.experts_left) == (["good"], {"bad": RESULTS})
    assert (products(good, given), products(bad, given)) == (2, 0)
    assert torch.equal(bad(*given[:3]), before)


class Config:
    _experts_implementation_internal = DEFAULT
    _experts_implementation = property(lambda self: self._experts_implementation_internal)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("where", ["module", "submodule", "list", "config"])
def test_a_setting_that_changes_later_is_noticed(use, where, compiled):
    def change(at):
        module = at.module
        return at.rows * module.gain * module.part.gain * module.gains[0] * module.config.gain

    part = nn.Module()
    part.gain = 1.0
    module = plant(change, gain=1.0, part=part, gains=[1.0] if where == "list" else (1.0,))
    given = inputs("cpu", F32)
    torch.compiler.reset()
    run = torch.compile(module, fullgraph=True, backend="eager") if compiled else module
    for gain in (1.0, 2.0, 1.0):
        if where == "list":
            module.gains[0] = gain
        else:
            {"module": module, "submodule": module.part, "config": module.config}[where].gain = gain
        assert_own_numbers([run(*given[:3])], module, given)
        assert products(module, given) == (2 if gain == 1 else 0)


@pytest.mark.slow
def test_a_setting_that_never_settles_ends_the_probes(use):
    module = plant(lambda at: at.rows * (at.module.step >= 0))
    for module.step in range(20):
        report = ovd.torch.patch(module)
    assert report.experts_left == {"": "its settings keep changing"}


def test_a_setting_that_no_code_reads_may_keep_changing(use):
    module, given = plant(), inputs("cpu", F32)
    for module.step in range(20):
        assert products(module, given) == 2


def test_a_setting_that_is_added_later_is_noticed(use):
    module = plant(lambda at: at.rows * getattr(at.module, "gain", 1))
    assert ovd.torch.patch(module).experts == [""]
    module.gain = 2
    assert ovd.torch.patch(module).experts_left == {"": RESULTS}


def test_a_module_that_cannot_be_copied_still_runs(use):
    module, given = plant(), inputs("cpu", F32)
    module.loop = []
    module.loop.append(module.loop)
    assert "could not be checked (RecursionError" in ovd.torch.patch(module).experts_left[""]
    assert_own_numbers(step(module, *given), module, given)


@both_backends
def test_layers_share_a_graph_only_if_they_share_a_verdict(use, device):
    skip_unless_compiled_by_ovd(device)
    torch.compiler.reset()
    first, given = plant(scaled, scale=1.0).to(device), inputs(device, F32)
    layers = [copy.deepcopy(first) for _ in range(12)]
    layers[5].scale = 3.0
    run = torch.compile(lambda layer, *args: layer(*args), fullgraph=True, backend="aot_eager")
    for number, layer in enumerate(layers):
        with torch.compiler.set_stance("default" if number in (0, 5) else "fail_on_recompile"):
            assert_own_numbers([run(layer, *given[:3])], layer, given)
    assert counts("grouped_gemm")["stock"] == 2 * 11


@contextlib.contextmanager
def low_precision_products():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", BF16),
        lambda: torch.device("meta"),
        torch._subclasses.FakeTensorMode,
        low_precision_products,
    ],
    ids=["no_grad", "inference_mode", "autocast", "meta", "fake", "low precision"],
)
def test_the_verdict_does_not_depend_on_the_callers_mode(use, mode):
    good, bad = plant(), plant(PLANTS["half the gradient"][0])
    with mode():
        assert ovd.torch.patch(good).experts == [""]
        assert ovd.torch.patch(bad).experts_left == {"": GRADIENTS}


@both_backends
@pytest.mark.parametrize("way", ["checkpoint", "reentrant", "compiled checkpoint"])
@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_a_first_call_may_be_checkpointed(use, device, way, scale):
    module, given = plant(scaled, scale=scale).to(device), inputs(device, F32)

    def run(*args):
        return torch.utils.checkpoint.checkpoint(module, *args, use_reentrant=way == "reentrant")

    if way == "compiled checkpoint":
        skip_unless_compiled_by_ovd(device)
        torch.compiler.reset()
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    out = run(*given[:3])
    out.backward(given[3])
    assert bool(counts("grouped_gemm")) == (scale == 1)
    gradients = (each.grad for each in (given[0], given[2], *module.parameters()))
    assert_own_numbers((out, *gradients), module, given)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_a_first_call_may_be_captured(use, scale):
    if not is_hopper():
        pytest.skip("aten's kernel for this GPU may read the offsets on the host")
    warmed, module = (plant(scaled, scale=scale).to("cuda", BF16) for _ in range(2))
    given = inputs("cuda", BF16)
    with torch.no_grad():
        warmed(*given[:3])
        graph, out = capture(lambda: module(*given[:3]))
    graph.replay()
    assert_own_numbers([out], module, given)


@pytest.mark.parametrize("weights", ["meta", "flattened", "emptied", "parametrized"])
@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_the_weights_need_not_be_there(use, weights, scale):
    with torch.device("meta"):
        module = plant(scaled, width=7168, scale=scale)
    for name, parameter in list(module.named_parameters()):
        if weights == "parametrized":
            parametrize.register_parametrization(module, name, nn.Identity())
        elif weights != "meta":
            setattr(module, name, nn.Parameter(torch.empty(100 if weights == "flattened" else 0)))
        if weights == "emptied":
            getattr(module, name).ds_shape = parameter.shape
    assert ovd.torch.patch(module).experts_left == ({} if scale == 1 else {"": RESULTS})


@both_backends
def test_a_probe_leaves_no_trace(hooked, device):
    calls = []
    changes = [PLANTS[name][:2] for name in ("norm", "dropout")] + [(scaled, {"scale": 1.0})]
    modules = nn.ModuleList(plant(change, **members) for change, members in changes).to(device)
    for module in modules.modules():
        module.register_forward_hook(lambda *_: calls.append(1))

    def state():
        allocations = device == "cuda" and torch.cuda.memory_stats()["allocation.all.allocated"]
        shapes = hooked.ovctl.json("shapes")
        return torch.get_rng_state().tolist(), ovd.torch.stats(), allocations, shapes, len(calls)

    before = state()
    assert ovd.torch.patch(modules).experts == ["2"]
    assert state() == before
    assert all(each.grad is None for each in modules.parameters())


def test_a_probed_module_can_be_freed(use):
    module = plant()
    module.forward = module.forward
    module(*inputs("cpu", F32)[:3])
    weight = weakref.ref(module.down_proj)
    del module
    gc.collect()
    assert weight() is None


@pytest.mark.gpu
def test_a_child_can_train_after_its_parent_has_probed(run_script):
    """Where there is a GPU, autograd refuses to run in a child once it has run in the parent."""
    source = """
        import os, sys, torch, transformers, ovd.torch
        config = transformers.MixtralConfig(
            vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1
        )
        torch.set_num_threads(1)
        assert ovd.torch.patch(transformers.MixtralForCausalLM(config)).experts
        if not os.fork():
            torch.ones(2, requires_grad=True).sum().backward()
            os._exit(0)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    done = run_script(source)
    assert done.returncode == 0, done.stderr
