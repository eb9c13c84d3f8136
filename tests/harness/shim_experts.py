"""Small experts modules and their inputs, for the tests of the "ovd" experts implementation."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.activations import ACT2FN
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

from harness.shim import assert_near

EXPERTS, TOP_K, WIDTH, INNER, TOKENS = 6, 3, 64, 32, 37
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
DEFAULT = "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"


def skip_unless_compiled_by_ovd(device):
    if device == "cpu" and torch.__version__ < "2.11":
        pytest.skip("with this PyTorch, compiled experts on the CPU are left to transformers")


def _experts_class(gate, bias, transposed, inner):
    has_gate = gate != "none"
    first = "gate_up_proj" if has_gate else "up_proj"
    shapes = {first: (inner * (1 + has_gate), WIDTH), "down_proj": (WIDTH, inner)}

    @use_experts_implementation(has_gate=has_gate, has_bias=bias, is_transposed=transposed)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, ACT2FN["silu" if gate == "silu" else "gelu"]
            for name, (n, k) in shapes.items():
                weight = torch.randn(EXPERTS, *((k, n) if transposed else (n, k))) / k**0.5
                setattr(self, name, nn.Parameter(weight))
                if bias:
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, n)))

        def linear(self, name, expert, x):
            weight = getattr(self, name)[expert]
            y = x @ (weight if transposed else weight.T)
            return y + getattr(self, f"{name}_bias")[expert] if bias else y

        def forward(self, x, index, weights):
            out = 0
            for expert in range(EXPERTS):
                rows = self.linear(first, expert, x)
                rows = self._apply_gate(rows) if has_gate else self.act_fn(rows)
                share = (weights * (index == expert)).sum(1, keepdim=True)
                out = out + share * self.linear("down_proj", expert, rows)
            return out

    if gate == "own":
        # It is not zero at zero.
        Experts._apply_gate = lambda _, rows: rows[:, ::2].sigmoid() * (rows[:, 1::2] + 1)
    return Experts


_shared_class = functools.cache(_experts_class)


def make(device, dtype, gate="silu", bias=False, transposed=False, inner=INNER, shared=False):
    """
    With an `inner` above half of WIDTH, ovd applies the routing weights last. The module's class is
    new, so its first call has ovd probe it. That is slow, and tests with many cases of the same
    forms ask for a `shared` class.
    """
    kind = (_shared_class if shared else _experts_class)(gate, bias, transposed, inner)
    return kind(SimpleNamespace(_experts_implementation="ovd")).to(device, dtype)


def inputs(device, dtype, tokens=TOKENS, elsewhere=0.0):
    """Expert 2 gets no token. That share of the slots is for another rank."""
    scores = torch.rand(tokens, EXPERTS, device=device)
    scores[:, 2] = 0
    weights, index = scores.topk(TOP_K)
    index = index.masked_fill(torch.rand_like(weights) < elsewhere, EXPERTS)
    x, dy = torch.randn(2, tokens, WIDTH, device=device, dtype=dtype)
    return x.clone().requires_grad_(), index, weights.to(dtype).requires_grad_(), dy


def step(module, x, index, weights, dy):
    out = module(x, index, weights)
    return out, *torch.autograd.grad(out, (x, weights, *module.parameters()), dy)


def exact_step(module, x, index, weights, dy):
    module = copy.deepcopy(module).to(F64)
    module.config._experts_implementation = "eager"
    return step(module, x.double(), index, weights.double(), dy.double())


def assert_right(results, module, given, dtype):
    for got, exact in zip(results, exact_step(module, *given), strict=True):
        assert_near(got, exact, dtype, slack=3)


def chosen(module, name):
    """A copy that uses that implementation, and expects other ranks' slots."""
    module = copy.deepcopy(module)
    module.config._experts_implementation = name
    module._is_expert_parallel = True
    return module
