"""Patched norms, and those that are left and counted, under PyTorch's compilers and tracers."""

import io
import pickle

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import ovd.torch
from harness import both_backends
from harness.shim import counts
from harness.shim_norms import WIDTH, bypasses, pair


class ClampedRMSNorm(nn.Module):
    def forward(self, x):
        return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))).clamp(max=2.0)


class Breaks(nn.Module):
    """The compiler gives up on a loop with a graph break, and starts afresh in what it calls."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return x


def norms():
    return nn.Sequential(LlamaRMSNorm(WIDTH), nn.RMSNorm(WIDTH), ClampedRMSNorm())


def with_replaced_forward():
    model = norms()
    model[0].forward = torch.neg
    return model


def compile_and_run(model, x):
    graphs = []

    def backend(graph, _):
        calls = (node for node in graph.graph.nodes if node.op.startswith("call"))
        graphs.append([node.target for node in calls])
        return graph

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend)
    return [compiled(x) for _ in range(3)][-1], graphs


@both_backends
@pytest.mark.parametrize(
    "make",
    [norms, with_replaced_forward, lambda: Breaks(norms()), lambda: LlamaRMSNorm(WIDTH)],
    ids=["whole", "replaced", "graph-breaks", "alone"],
)
def test_the_compiler_gets_stocks_graphs(serving, device, make):
    model, stock, report = pair(make().to(device))
    x = torch.randn(4, WIDTH, device=device)
    bypasses()
    (y, graphs), (expected, stock_graphs) = compile_and_run(model, x), compile_and_run(stock, x)
    assert graphs == stock_graphs
    assert torch.equal(y, expected)
    names = [type(model.get_submodule(name)).__name__ for name in (*report.patched, *report.left)]
    assert bypasses().keys() == {(name, "it is compiled") for name in names}
    assert counts() == {}


def script(model, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


TOOLS = {
    "script": script,
    "trace": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("make", [norms, ClampedRMSNorm, lambda: LlamaRMSNorm(WIDTH)])
def test_a_tool_makes_of_it_what_it_makes_of_stock(serving, tool, make):
    if tool in ("script", "trace") and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    model, stock, _ = pair(make())
    x = torch.randn(4, WIDTH)
    made = TOOLS[tool](model, x)
    counts()
    with torch.no_grad():
        y = made(x)
    torch.testing.assert_close(y, stock(x))
    # fx keeps a module of torch.nn's whole, and so it is still patched.
    assert counts() == ({"leased": 1} if (tool, make) == ("fx", norms) else {})


def test_a_module_whose_forward_is_replaced_is_counted_until_unpatched(use):
    model, _, report = pair(with_replaced_forward()[:1])
    bypasses()
    model(torch.ones(WIDTH))
    assert bypasses() == {("LlamaRMSNorm", report.left["0"]): 1}
    assert ovd.torch.unpatch(model) == []
    assert type(model[0]) is LlamaRMSNorm


def test_sharded_weights_are_served_and_dtensor_inputs_are_counted(run_script, shared_daemon):
    source = """
        import torch, torch.distributed as dist, ovd.torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import distribute_module, distribute_tensor
        from transformers.models.llama.modeling_llama import LlamaRMSNorm
        from ovd.torch import _bypasses

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        mesh, x = init_device_mesh("cpu", (1,)), torch.randn(4, 64)
        early, late, spread = (LlamaRMSNorm(64) for _ in range(3))
        ovd.torch.patch(early)
        for norm in (early, late):
            fully_shard(norm, mesh=mesh)
            assert ovd.torch.patch(norm).patched
            y = norm(x)
            y.sum().backward()
            torch.testing.assert_close(norm.weight.grad.full_tensor(), y.sum(0))
        assert ovd.torch.patch(distribute_module(spread, mesh)).patched
        torch.testing.assert_close(spread(distribute_tensor(x, mesh)).full_tensor(), y)
        print(ovd.torch.stats()["rms_norm"]["leased"], *(each.why for each in _bypasses.counts()))
        dist.destroy_process_group()
    """
    done = run_script(source, shared_daemon, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.stdout.splitlines()[-1:] == ["2 its input is a DTensor"], done.stderr
