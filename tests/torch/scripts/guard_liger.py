"""
Liger's kernels in a job: its references against them, and then a patched Llama. The arguments are
the device, and whether ovd.torch.enable() comes "before" or "after" Liger. Prints JSON.
"""

import json
import sys

import torch

import ovd.torch
from ovd.torch._adapters import liger_references as references

device, when = sys.argv[1:]
torch.set_default_device(device)
if when == "before":
    ovd.torch.enable()
    assert "liger_kernel" not in sys.modules

import transformers  # noqa: E402
from liger_kernel import ops  # noqa: E402
from liger_kernel.transformers import apply_liger_kernel_to_llama  # noqa: E402

bound_apply = ops.LigerSiLUMulFunction.apply


def new(*sizes):
    return torch.randn(sizes, requires_grad=True)


def results(function, arguments):
    """Some kernels write over their inputs and the incoming gradients."""
    copies = [each.clone() if isinstance(each, torch.Tensor) else each for each in arguments]
    ys = function(*copies)
    ys = [y for y in (ys if isinstance(ys, tuple) else [ys]) if y is not None]
    leaves = [each for each in arguments if getattr(each, "requires_grad", False)]
    gradients = torch.autograd.grad(ys, leaves, [y.detach().cos() for y in ys])
    return [*ys, *gradients], [y.stride() for y in ys]


def compare(function, reference, *arguments):
    ours, theirs = results(reference, arguments), results(function.apply, arguments)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def compare_references():
    for x, weight, *options in (
        (new(2, 3, 40), new(40)),
        (new(3, 2, 40).transpose(0, 1), new(40), 1.0, "gemma", False),
        (new(3, 40), None),
    ):
        compare(ops.LigerRMSNormFunction, references.rms_norm, x, weight, 1e-6, *options)
    for options in ((), (0.5, 2.0)):
        compare(ops.LigerSiLUMulFunction, references.swiglu, new(3, 40), new(3, 40), *options)
    for table, rotary_dim in (((2, 3, 16), None), ((1, 3, 8), None), ((3, 8), 16)):
        arguments = new(2, 4, 3, 16), new(2, 2, 3, 16), *torch.randn(2, *table)
        compare(ops.LigerRopeFunction, references.rope, *arguments, None, 1, rotary_dim)
    target = torch.tensor([1, -100, 5, 30])
    for options in (
        (target,),
        (torch.full_like(target, -100),),
        (target, new(33), torch.rand(33), -100, 0.1, 0.2),
        (target, None, None, -100, 0.1, 0.2, "sum", 3.0),
        (target, None, None, -100, 0.0, 0.0, "none", None, False, None, True),
    ):
        pair = ops.LigerFusedLinearCrossEntropyFunction, references.fused_linear_cross_entropy
        compare(*pair, new(4, 8), new(33, 8), *options)


class Halved(ops.LigerSiLUMulFunction):
    @staticmethod
    def forward(ctx, a, b):
        return a / 2


def served():
    stats = ovd.torch.stats(reset=True)
    return {name: op["served_by"] for name, op in stats.items() if "liger" in name}


def step():
    model.zero_grad()
    loss = model(ids, labels=ids).loss
    loss.backward()
    return [loss, *(each.grad for each in model.parameters())]


torch.manual_seed(0)
apply_liger_kernel_to_llama()
sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 20, "num_hidden_layers": 1}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
ids, x = torch.randint(20, (1, 4)), torch.randn(1, 4, 24)

ovd.torch.enable()
guarded, report = step(), {"guarded": served()}
bound_apply(x, x + 1)
assert torch.equal(Halved.apply(x, x), x / 2)
report["bound"] = sum(served()["liger.swiglu"].values())
by_hand = ovd.torch.guard(
    ops.LigerSiLUMulFunction.apply, references.swiglu, name="liger.mine", overwrites=(0, 1)
)
by_hand(x, x + 1)
assert [name for name, calls in served().items() if calls] == ["liger.mine"]
norm, hidden = model.model.norm, new(1, 4, 16)
compiled = torch.compile(norm, fullgraph=True, backend="aot_eager")
with torch.no_grad():
    torch.testing.assert_close(compiled(hidden), references.rms_norm(hidden, norm.weight, 1e-6))
report["compiled"] = sum(served()["liger.rms_norm"].values())

ovd.torch.disable()
torch.testing.assert_close(guarded, step())
bound_apply(x, x + 1)
report["disabled"] = served()
if when == "after":
    compare_references()
print(json.dumps(report))
