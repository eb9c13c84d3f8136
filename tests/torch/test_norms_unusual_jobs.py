"""What works with a stock norm, however unusual, works with a patched one."""

import abc
import functools
import io
import types

import pytest
import torch
from torch import nn

import ovd.torch
from harness.shim import assert_near, counts
from harness.shim_norms import BF16, WIDTH, pair


def new_class():
    class OwnRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(WIDTH))

        def gain(self):
            return 1 + self.weight.float()

        def forward(self, x):
            wide = x.float()
            return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.gain()).to(
                x.dtype
            )

    return OwnRMSNorm


def test_the_probe_fills_no_cache_of_the_modules(serving):
    class CachedRMSNorm(new_class()):
        folded = functools.cached_property(lambda self: 1 + self.weight.detach())

        def gain(self):
            return self.folded

    module = CachedRMSNorm()
    assert ovd.torch.patch(module).left == {"": "it uses self.folded"}
    assert "folded" not in vars(module)


def test_the_probe_imports_nothing_for_a_lazy_package(serving):
    asked = []
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = asked.append

    class LazyRMSNorm(new_class()):
        def gain(self):
            return lazy.ops.gain

    assert (ovd.torch.patch(LazyRMSNorm()).left, asked) == ({"": "it uses lazy.ops"}, [])


@pytest.mark.parametrize("reach", ["attribute", "local", "directly"])
def test_settings_that_are_kept_in_a_class(serving, reach):
    class Config:
        scale = 1.0

    def by_local(self):
        config = Config
        return config.scale

    scale = {
        "attribute": lambda self: self.config.scale,
        "local": by_local,
        "directly": lambda self: Config.scale,
    }

    class ScaledRMSNorm(new_class()):
        read_scale = scale[reach]

        def gain(self):
            return self.weight * self.read_scale()

    module, x = ScaledRMSNorm(), torch.randn(4, WIDTH)
    module.config = Config
    ovd.torch.patch(module)
    before = module(x)
    Config.scale = 2.0
    assert_near(module(x), 2 * before)


def test_a_weight_that_changes_between_the_passes(serving):
    def gradient(norm):
        leaf = x.clone().requires_grad_()
        y = norm(leaf)
        with torch.no_grad():
            norm.weight.add_(1)
        y.pow(3).sum().backward()
        return leaf.grad

    (module, stock, _), x = pair(new_class()()), torch.randn(4, WIDTH)
    for _ in range(2):
        assert_near(gradient(module), gradient(stock), slack=5)
    assert counts() == {"leased": 2}


def test_wrapping_the_classs_forward_as_read_from_a_patched_module(serving):
    kind, x = new_class(), torch.randn(4, WIDTH)
    module = kind()
    ovd.torch.patch(module)
    before, original = module(x), type(module).forward
    kind.forward = lambda self, x: 2 * original(self, x)
    assert_near(module(x), 2 * before)


def test_deriving_from_a_patched_class_and_an_abstract_one(serving):
    module = new_class()()
    ovd.torch.patch(module)
    module.__class__ = type("Mixed", (type("Mixin", (nn.Module, abc.ABC), {}), type(module)), {})
    module(torch.randn(4, WIDTH))
    assert counts() == {"leased": 1}


def test_a_pickle_is_stocks_and_leaves_the_module_patched(use):
    module, saved = nn.RMSNorm(WIDTH), io.BytesIO()
    ovd.torch.patch(module)
    torch.save(module, saved)
    saved.seek(0)
    with torch.serialization.safe_globals([nn.RMSNorm]):
        assert type(torch.load(saved)) is nn.RMSNorm
    assert ovd.torch.unpatch(module) == [""]


def test_pytorchs_own_norm_is_compiled_by_itself(serving):
    module, graphs = nn.RMSNorm(WIDTH), []
    ovd.torch.patch(module)
    torch.compiler.reset()
    compiled = torch.compile(
        module, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    compiled(torch.randn(4, WIDTH))
    assert len(graphs) == 1


def test_compiled_autograd(serving):
    module, stock, _ = pair(new_class()().to(BF16))
    x = torch.randn(4, WIDTH, dtype=BF16)
    for each in (module, stock):
        loss = each(x).float().pow(3).sum()
        with torch._dynamo.compiled_autograd._enable(
            torch.compile(backend="aot_eager", fullgraph=True)
        ):
            loss.backward()
    assert_near(module.weight.grad, stock.weight.grad, slack=5)
    assert counts() == {"leased": 1}
