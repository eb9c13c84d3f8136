"""Norms that patch() has never heard of. Each must be served rightly, or run its own code."""

import copy
import os
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint

import ovd.torch
from harness import both_backends
from harness.shim import assert_near, capture, counts
from harness.shim_norms import BF16, F32, WIDTH, assert_like_stock, bypasses, pair

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")
OPTIONS = types.SimpleNamespace(doubles=False)
LOG = []


def make(forward, name="OwnRMSNorm", **attributes):
    module = type(name, (nn.Module,), {"forward": forward})()
    module.gamma = nn.Parameter(torch.ones(WIDTH))
    for key, value in {"tiny": 1e-3, **attributes}.items():
        setattr(module, key, value)
    return module


def unit(x, eps=1e-3):
    return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)


def plain(self, x):
    return unit(x, self.tiny).to(x.dtype) * self.gamma


def without_autocast(self, x):
    with torch.autocast(x.device.type, enabled=False):
        return plain(self, x)


def in_place_on_its_own_values(self, x):
    y = unit(x)
    y *= self.gamma
    return y.type_as(x)


def checks_its_width(self, x):
    *_, width = x.shape
    if width != self.gamma.shape[0]:
        raise ValueError(width)
    wide = x.float()
    return wide / ((wide * wide).sum(dim=-1, keepdim=True) / width + 1e-3).sqrt() * self.gamma


SERVED = {
    "plain": plain,
    "no autocast": without_autocast,
    "in place": in_place_on_its_own_values,
    "sum": checks_its_width,
    "offset in the weight's dtype": lambda self, x: unit(x).type_as(x) * (1 + self.gamma),
    "weight cast to x's": lambda self, x: unit(x).type_as(x) * self.gamma.type_as(x),
    "bias": lambda self, x: (unit(x) * self.gamma + self.gamma).to(x.dtype),
    "constant": lambda self, x: 0.5 * plain(self, x),
    "f32 result": lambda self, x: unit(x),
    "aten": lambda self, x: F.rms_norm(x, x.shape[-1:], self.gamma.to(x.dtype)),
    "weight first": lambda self, x: (
        self.gamma * x.float() * (1 / torch.sqrt(torch.mean(x.float() ** 2, -1, True) + 1e-3))
    ),
}


@both_backends
@pytest.mark.parametrize("name", SERVED)
def test_other_ways_to_write_a_norm_are_served(serving, device, name):
    module, stock, report = pair(make(SERVED[name]).to(device))
    assert report.patched == [""]
    for x_dtype, weight_dtype in [(F32, F32), (BF16, F32), (BF16, BF16), (F32, BF16)]:
        x = 0.1 * torch.randn(4, 8, WIDTH).to(device, x_dtype).transpose(0, 1)
        with torch.autocast(device, BF16, enabled=x_dtype != weight_dtype):
            assert_like_stock(module.to(weight_dtype), stock.to(weight_dtype), x)
        assert counts() == {"leased": 1}


class Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return unit(x)

    @staticmethod
    def backward(ctx, dy):
        return dy


def counts_calls(self, x):
    self.tiny += 0
    return plain(self, x)


def logs(self, x):
    LOG.append(None)
    return plain(self, x)


def overwrites(self, x):
    return x.mul_(torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3))


def hides_the_refusal(self, x):
    try:
        x = x.clamp(-1e4, 1e4)
    except BaseException:
        self.gamma.dim()
    return plain(self, x)


def frozen_statistic(self, x):
    with torch.no_grad():
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)
    return x * scale


def reduces_across_ranks(self, x):
    squares = x.pow(2).mean(-1, keepdim=True)
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(squares)
    return x * torch.rsqrt(squares + 1e-3)


LEFT = {
    "clamp": lambda self, x: plain(self, x.clamp(-6e4, 6e4)),
    "nan_to_num": lambda self, x: plain(self, x).nan_to_num(),
    "length": lambda self, x: plain(self, x) * (2 if x.shape[1] > 4096 else 1),
    "one token": lambda self, x: plain(self, x) * (2 if x.size(1) == 1 else 1),
    "numel": lambda self, x: plain(self, x) * (2 if x.numel() > 1e6 else 1),
    "len": lambda self, x: plain(self, x) * (2 if len(x) > 99 else 1),
    "values": lambda self, x: plain(self, x) * (2 if x.max() > 1e4 else 1),
    "layout": lambda self, x: plain(self, x) * (1 if x.is_contiguous() else 2),
    "dropout": lambda self, x: F.dropout(plain(self, x), 1e-9) if self.training else plain(self, x),
    "chance": lambda self, x: plain(self, x) * (2 if random.random() < 1e-9 else 1),
    "environment": lambda self, x: plain(self, x) * (2 if os.environ.get("DOUBLE") else 1),
    "grad mode": lambda self, x: plain(self, x) * (1 if torch.is_grad_enabled() else 2),
    "detach": lambda self, x: x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-3),
    "data": lambda self, x: unit(x) * self.gamma.data,
    "function": lambda self, x: Passes.apply(x),
    "pointer": lambda self, x: plain(self, x) if x.data_ptr() else x,
    "tuple": lambda self, x: (plain(self, x), x),
    "channels": lambda self, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-3),
    "eps outside": lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-12),
    "l2": lambda self, x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-3),
    "f64": lambda self, x: x * torch.rsqrt(x.double().pow(2).mean(-1, keepdim=True)).float(),
    "counter": counts_calls,
    "log": logs,
    "overwrites": overwrites,
    "except": hides_the_refusal,
    "no_grad": frozen_statistic,
    "collective": reduces_across_ranks,
}


@both_backends
@pytest.mark.parametrize("name", LEFT)
def test_what_numbers_would_not_show_is_left_and_counted(serving, device, name):
    LOG.clear()
    state = random.getstate()
    module, stock, report = pair(make(LEFT[name]).to(device))
    assert (LOG, random.getstate()) == ([], state)
    assert "could not be checked" not in report.left[""]
    bypasses()
    x = torch.randn(2, 5, WIDTH, device=device)
    torch.testing.assert_close(module(x.clone()), stock(x.clone()), rtol=0, atol=0)
    assert bypasses() == {("OwnRMSNorm", report.left[""]): 1}
    assert counts() == {}


BRANCHES = {
    "training": lambda self, x: self.training,
    "rank": lambda self, x: x.ndim == 2,
    "dtype": lambda self, x: x.dtype == BF16,
    "device": lambda self, x: x.is_cuda,
    "autocast": lambda self, x: torch.is_autocast_enabled(x.device.type),
    "setting": lambda self, x: self.doubles,
    "absent setting": lambda self, x: getattr(self, "later", False),
    "list": lambda self, x: self.flags[0],
    "config": lambda self, x: self.config.doubles,
    "global": lambda self, x: OPTIONS.doubles,
    "class": lambda self, x: type(self).shared,
}


@both_backends
@pytest.mark.parametrize("name", BRANCHES)
def test_a_verdict_follows_the_calls_conditions(serving, device, monkeypatch, name):
    doubles = BRANCHES[name]
    stock = make(
        lambda self, x: plain(self, x) * (2 if doubles(self, x) else 1),
        doubles=False,
        flags=[False],
        config=types.SimpleNamespace(doubles=False),
    )
    type(stock).shared = False
    module, stock, _ = pair(stock.eval())
    x = torch.randn(4, 8, WIDTH, device=device)
    assert_like_stock(module.to(device), stock.to(device), x)

    monkeypatch.setattr(OPTIONS, "doubles", True)
    type(stock).shared = True
    for each in (module, stock):
        each.doubles = each.later = each.flags[0] = each.config.doubles = True
    assert_like_stock(module, stock, x)
    with torch.autocast(device, BF16):
        assert_like_stock(module.train(), stock.train(), x[0].to(BF16))
    assert counts() == {"leased": 3}


def test_a_call_that_fails_its_own_probe_is_counted(serving):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3) * self.gamma

    module, stock, report = pair(make(forward))
    assert report.patched == [""]
    bypasses()
    x = torch.randn(4, WIDTH, dtype=BF16)
    assert torch.equal(module(x), stock(x))
    assert bypasses() == {("OwnRMSNorm", "it rounds where ovd does not, with these dtypes"): 1}


def test_a_setting_that_keeps_changing_stops_being_probed(serving):
    module, stock, _ = pair(make(plain))
    bypasses()
    x = torch.randn(4, WIDTH)
    for step in range(40):
        module.tiny = stock.tiny = 0.1 * step
        assert_near(module(x), stock(x))
    assert bypasses() == {("OwnRMSNorm", "its settings keep changing"): 8}


def test_only_rms_norms_are_listed_whatever_their_names(use):
    def centred(self, x):
        x = x - x.mean(-1, keepdim=True)
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)

    def block(self, x):
        raise AssertionError(torch.rsqrt(x.mean()))

    model = nn.ModuleDict(
        {
            "rms": make(plain, "LayerNorm"),
            "unnamed": make(plain, "Rescale"),
            "clamped": make(lambda self, x: plain(self, x).clamp(max=9), "Norm"),
            "centred": make(centred, "LayerNorm"),
            "block": make(block, "PreNormBlock", inner=nn.Linear(2, 2)),
            "wrapper": make(lambda self, x: x, "AdaRMSNorm", inner=nn.Linear(2, 2)),
            "torch": nn.Sequential(nn.LayerNorm(4), nn.BatchNorm1d(4), nn.GroupNorm(2, 4)),
        }
    )
    report = ovd.torch.patch(model)
    assert (report.patched, list(report.left)) == (["rms", "unnamed"], ["clamped"])


def _selective():
    policy = checkpoint.CheckpointPolicy.MUST_SAVE
    return checkpoint.create_selective_checkpoint_contexts(
        lambda _, op, *args, **kwargs: policy if "mean" in str(op) else False
    )


CHECKPOINTS = {
    "none": lambda layer, x: layer(x),
    "hooks": lambda layer, x: checkpoint.checkpoint(layer, x, use_reentrant=False),
    "reentrant": lambda layer, x: checkpoint.checkpoint(layer, x, use_reentrant=True),
    "selective": lambda layer, x: checkpoint.checkpoint(
        layer, x, use_reentrant=False, context_fn=_selective
    ),
}


@both_backends
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_first_call_under_a_checkpoint_whose_input_is_then_overwritten(serving, device, kind):
    def gradient(norm):
        def layer(h):
            h = h * 1
            h += 8 * norm(h)
            return h.sin()

        leaf = x.clone().requires_grad_()
        CHECKPOINTS[kind](layer, leaf).sum().backward()
        return leaf.grad

    def forward(self, x):
        return unit(x.float()).to(x.dtype) * self.gamma

    module, stock, _ = pair(make(forward).to(device, BF16))
    x = torch.randn(32, WIDTH).to(device, BF16)
    state = torch.get_rng_state()
    for _ in range(3):
        assert_near(gradient(module), gradient(stock), slack=5)
    assert torch.equal(torch.get_rng_state(), state)
    assert ("leased" in counts()) == (kind != "selective")


@pytest.mark.parametrize("kind", [kind for kind in CHECKPOINTS if kind != "none"])
def test_a_checkpoint_that_begins_to_overwrite_the_input_in_a_later_step(serving, kind):
    def gradient(norm, overwrites):
        def layer(h):
            h = h * 1
            return (h.add_ if overwrites else h.add)(8 * norm(h)).sin()

        leaf = x.clone().requires_grad_()
        CHECKPOINTS[kind](layer, leaf).sum().backward()
        return leaf.grad

    def forward(self, x):
        return unit(x.float()).to(x.dtype) * self.gamma

    module, stock, _ = pair(make(forward).to(BF16))
    x = torch.randn(32, WIDTH, dtype=BF16)
    for overwrites in (False, False, True, True):
        assert_near(gradient(module, overwrites), gradient(stock, overwrites), slack=5)


def test_an_input_that_is_left_alone_is_copied_only_in_the_first_step(serving):
    module, _, _ = pair(make(plain).to(BF16))
    x = torch.randn(4, WIDTH, dtype=BF16, requires_grad=True)
    shared = []
    for _ in range(2):
        y = module(x)
        shared.append(y.grad_fn.next_functions[0][0].name() != "CloneBackward0")
        y.sum().backward()
    assert shared == [False, True]


@both_backends
def test_a_first_call_in_inference_mode(serving, device):
    module, stock, _ = pair(make(plain).to(device))
    with torch.inference_mode():
        x = torch.randn(4, WIDTH, device=device)
        assert_near(module(x), stock(x))
    assert counts() == {"leased": 1}


def test_a_copy_of_sliced_rows_keeps_their_gaps(serving):
    module, stock, _ = pair(make(plain).to(BF16))
    x = torch.randn(4, 3, WIDTH, dtype=BF16)[:, 1]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        module(x)
    assert (saved[0].stride(), saved[0].data_ptr() == x.data_ptr()) == (x.stride(), False)
    assert_like_stock(module, stock, x)


def test_ligers_norm_is_left_to_its_guard(use):
    liger = pytest.importorskip("liger_kernel.transformers")
    assert "LigerRMSNormFunction" in ovd.torch.patch(liger.LigerRMSNorm(WIDTH)).left[""]


def test_batched_gradients(serving):
    module, stock, _ = pair(make(plain))
    x = torch.randn(2, WIDTH)
    jacobian = torch.autograd.functional.jacobian
    assert_near(jacobian(module, x, vectorize=True), jacobian(stock, x, vectorize=True))


@pytest.mark.gpu
def test_nothing_is_probed_during_a_capture(serving):
    module, stock, _ = pair(make(plain).cuda())
    x = torch.randn(4, WIDTH, device="cuda")
    expected = stock(x)
    bypasses()
    with torch.no_grad():
        graph, y = capture(lambda: module(x))
        graph.replay()
        assert torch.equal(y, expected)
        assert ["capture" in why for _, why in bypasses()] == [True]
        module(x)
        graph, y = capture(lambda: module(x))
    graph.replay()
    assert_near(y, expected)
    assert counts() == {"leased": 2}


def test_a_patched_module_is_found_by_its_type(use):
    module, stock, _ = pair(nn.RMSNorm(WIDTH))
    assert {nn.RMSNorm: "no decay"}[type(module)] == "no decay"
    assert type(copy.copy(module)) is type(stock)
