"""nn.RMSNorm with an input of another dtype than its weight's, as under autocast."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ovd.torch
from harness import both_backends
from harness.shim import assert_near, assert_same_gradients, counts, exact_norm, norm_counts
from harness.shim_norms import BF16, F16, F32, WIDTH, assert_like_stock, bypasses, vary

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype", "ignore:.*no new shape")
WAYS = ["enable", "patch", "both"]


class Unhooked(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        ovd.torch.disable()
        return self.module(x)


def turn_on(way, module):
    module = copy.deepcopy(module)
    if way != "patch":
        ovd.torch.enable()
    if way != "enable":
        assert ovd.torch.patch(module).patched == [""]
    bypasses()
    return module


def mixed(device):
    x = torch.randn(8, WIDTH).to(device, BF16).requires_grad_()
    return x, torch.randn(WIDTH, device=device, requires_grad=True)


@both_backends
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize(
    "dtypes", [(BF16, F32), (F16, F32), (F32, BF16), (F16, BF16), (BF16, BF16)]
)
def test_it_is_served_with_stocks_dtype_and_rounding(serving, device, way, autocast, dtypes):
    stock = vary(nn.RMSNorm(WIDTH)).to(device, dtypes[1])
    # Small enough that the default eps shows.
    x = 1e-3 * torch.randn(4, 8, WIDTH).to(device, dtypes[0]).transpose(0, 1)
    module = turn_on(way, stock)
    with torch.autocast(device, BF16, enabled=autocast):
        assert_like_stock(module, Unhooked(stock), x)
    assert norm_counts() == ({"leased": 1}, {"leased": 1})
    assert bypasses() == {}


@both_backends
@pytest.mark.parametrize("way", WAYS)
def test_with_no_daemon_it_gives_stocks_bits_and_counts_once(use, device, way):
    stock = vary(nn.RMSNorm(WIDTH)).to(device)
    x, _ = mixed(device)
    expected = stock(x)
    y = turn_on(way, stock)(x)
    assert torch.equal(y, expected)
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, expected)))
    assert (bypasses(), counts()["stock"]) == ({}, 1)


@both_backends
@pytest.mark.parametrize("reentrant", [True, False])
def test_the_hook_under_a_checkpoint_that_loses_its_daemon(hooked, use, device, reentrant):
    x, weight = mixed(device)
    y = checkpoint(F.rms_norm, x, (WIDTH,), weight, 1e-6, use_reentrant=reentrant)
    assert counts() == {"leased": 1}
    use(None)
    y.sum().backward()
    assert_near(weight.grad, exact_norm(x).sum(0), BF16)


@both_backends
def test_the_hook_lets_a_job_overwrite_x(hooked, device):
    x, weight = mixed(device)
    h = x * 1
    y = F.rms_norm(h, (WIDTH,), weight, 1e-6)
    h += y
    assert_same_gradients(y, exact_norm(x, weight), (x, weight))


@both_backends
def test_the_hook_with_several_dimensions(hooked, device):
    module = vary(nn.RMSNorm((4, 16))).to(device)
    x = torch.randn(8, 4, 16).to(device, BF16)
    assert_like_stock(module, Unhooked(module), x)
    assert counts() == {"leased": 1}


def test_the_hook_leaves_transforms_and_the_compiler_working(hooked):
    x, weight = mixed("cpu")

    def norm(x):
        return F.rms_norm(x, (WIDTH,), weight, 1e-6)

    def second(function):
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), weight)[0]

    exact = exact_norm(x, weight)
    assert_near(torch.vmap(norm)(x), exact)
    assert_near(torch.func.jvp(norm, (x,), (x,))[0], exact)
    assert_near(torch.compile(norm, fullgraph=True, backend="aot_eager")(x), exact)
    assert counts() == {}
    assert_near(second(norm), second(lambda x: exact_norm(x, weight)), BF16, slack=3)
    with torch.inference_mode():
        assert_near(norm(x), exact)
    assert counts() == {"leased": 2}
