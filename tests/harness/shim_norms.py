"""What the tests of patched norm modules share."""

import copy

import torch

import ovd.torch
from harness.shim import assert_near
from ovd.torch import _bypasses

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
WIDTH = 64


def vary(module):
    """Fresh weights are all 0 or all 1, which would hide a wrong formula."""
    for weight in module.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return module


def pair(module):
    """A copy of the module that patch() has seen, the module, and the report."""
    twin = copy.deepcopy(vary(module))
    return twin, module, ovd.torch.patch(twin)


def bypasses():
    """The calls by class and reason, since this was last asked."""
    found = {(each.caller, each.why): calls for each, calls in _bypasses.counts().items()}
    _bypasses.reset()
    return found


def _step(module, x):
    x = x.detach().requires_grad_()
    torch.manual_seed(1)
    y = module(x)
    inputs = [x, *module.parameters()]
    return y, torch.autograd.grad(y, inputs, torch.randn_like(y), materialize_grads=True)


def assert_like_stock(module, stock, x):
    """In dtype, layout, rounding and gradients."""
    (y, gradients), (expected, wanted) = _step(module, x), _step(stock, x)
    assert (y.dtype, y.stride()) == (expected.dtype, expected.stride())
    dtypes = {x.dtype, y.dtype, *(weight.dtype for weight in stock.parameters())}
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    assert_near(y, expected, coarsest)
    # The order of a sum flips a rare element. Rounding at another point changes a quarter of them.
    assert (~torch.isclose(y, expected, rtol=1e-5, atol=1e-6)).float().mean() < 0.02
    for mine, theirs in zip(gradients, wanted, strict=True):
        assert mine.dtype == theirs.dtype
        assert_near(mine, theirs, coarsest, slack=3)
