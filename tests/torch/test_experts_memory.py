"""ovd's experts need no more memory than transformers' grouped ones."""

import itertools
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ovd.torch
from harness import both_backends
from harness.shim_experts import BF16, F16, TOP_K, WIDTH, chosen, inputs, make
from ovd.torch import _ops

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*no new shape"),
    pytest.mark.parametrize("dtype", [BF16, F16], ids=str),
    pytest.mark.parametrize("inner", [WIDTH // 4, WIDTH // 2, WIDTH - 8, WIDTH, 4 * WIDTH]),
    pytest.mark.parametrize(("gate", "bias"), [("silu", False), ("gelu", False), ("own", True)]),
]

TOKENS = 400
# Indices and routing weights, which a real row of thousands of bytes dwarfs.
SLACK_BYTES = 24 * TOKENS * TOP_K


@pytest.fixture(autouse=True)
def _registered():
    ovd.torch.register_experts()


def contenders(*options):
    ours = make(*options, shared=True)
    stock = chosen(ours, "grouped_mm")
    stock._is_expert_parallel = False
    return ours, stock


def kept_bytes(module, *given):
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        out = module(*given)
    for tensor in (*given, *module.parameters(), out):
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


class Peak(TorchDispatchMode):
    """The most bytes that the results of ops hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.most = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        given = [tensor.untyped_storage() for tensor in tensors]
        for tensor in tree_leaves(results):
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage() not in given:
                self.live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.most = max(self.most, sum(self.live.values()))
        return results


@both_backends
def test_no_more_is_kept_for_the_backward_pass(use, device, dtype, inner, gate, bias):
    modules = contenders(device, dtype, gate, bias, False, inner)
    x, index, weights, _ = inputs(device, dtype, TOKENS)
    for learn in itertools.product([True, False], repeat=4):
        x.requires_grad_(learn[0]), weights.requires_grad_(learn[1])
        for module in modules:
            for name, parameter in module.named_parameters():
                parameter.requires_grad_(learn[2 + name.startswith("down")])
        ours, stock = (kept_bytes(module, x, index, weights) for module in modules)
        assert ours <= stock + (0 if all(learn) else SLACK_BYTES), learn


@both_backends
@pytest.mark.parametrize("training", [True, False])
def test_the_peak_is_no_higher(use, monkeypatch, device, dtype, inner, gate, bias, training):
    # A dispatch mode would otherwise be shown transformers' code.
    monkeypatch.setattr(_ops, "is_observed", lambda: False)
    x, index, weights, dy = inputs(device, dtype, TOKENS)

    def peak(module):
        with torch.set_grad_enabled(training), Peak() as mode:
            out = module(x, index, weights)
            if training:
                torch.autograd.grad(out, (x, weights, *module.parameters()), dy)
        return mode.most

    ours, stock = map(peak, contenders(device, dtype, gate, bias, False, inner))
    assert ours <= stock + SLACK_BYTES
