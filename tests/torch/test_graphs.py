"""CUDA graphs."""

import os

import pytest
import torch
import torch.nn.functional as F

import ovd.torch
from harness.shim import (
    assert_near,
    capture,
    counts,
    exact_add_norm,
    exact_norm,
    leaves,
    norm_counts,
)

pytestmark = pytest.mark.gpu


def assert_replays_right(graph, x, y):
    x.normal_()
    graph.replay()
    assert_near(y, exact_norm(x))


@pytest.mark.parametrize(
    "norm",
    [
        pytest.param(lambda x, w: F.rms_norm(x, (256,), w, 1e-6), id="aten"),
        pytest.param(ovd.torch.rms_norm, id="ovd"),
        pytest.param(
            lambda x, w: torch.mul(*ovd.torch.rms_norm(x, w, bias=w, residual=-2 * x)), id="fused"
        ),
    ],
)
def test_forward_and_backward_replay_with_a_new_dy(hooked, norm):
    with torch.cuda.stream(torch.cuda.Stream()):
        x, weight, dy = leaves("cuda", torch.bfloat16, (32, 256), (256,), (32, 256))

        def step():
            return torch.autograd.grad(norm(x, weight), (x, weight), dy.detach())

        assert ovd.torch.warm(step)
    graph, gradients = capture(step)
    assert norm_counts() == ({"leased": 2}, {"leased": 2})
    for tensor in (x, dy):
        tensor.detach().normal_()
    graph.replay()
    assert all(map(torch.equal, gradients, step()))


def test_in_place_replays_on_new_data(serving):
    x, residual = torch.randn(2, 32, 256, device="cuda", dtype=torch.bfloat16)

    def step():
        return ovd.torch.rms_norm(x, residual=residual, inplace=True)

    assert ovd.torch.warm(step)
    graph, _ = capture(step)
    assert counts() == {"leased": 2}
    y, h = exact_add_norm(x.normal_(), residual.normal_())
    graph.replay()
    assert_near(x, y)
    assert_near(residual, h)


def test_a_miss_is_declined_and_the_graph_is_right(hooked):
    x = torch.randn(5, 128, device="cuda")
    graph, (y, z) = capture(lambda: (F.rms_norm(x, (128,), eps=1e-6), ovd.torch.rms_norm(x)))
    assert counts() == {"stock": 2, "capturing": 2}
    assert_replays_right(graph, x, y)
    assert_replays_right(graph, x, z)


def test_an_isolated_call_is_declined(use, start_daemon):
    use(start_daemon(first_call="wait", allow_slower=True, run="isolated"))
    ovd.torch.enable()
    x = torch.randn(5, 128, device="cuda")
    F.rms_norm(x, (128,), eps=1e-6)
    graph, y = capture(lambda: F.rms_norm(x, (128,), eps=1e-6))
    assert counts() == {"isolated": 1, "stock": 1, "capturing": 1}
    assert_replays_right(graph, x, y)


def test_a_graph_keeps_a_kernel_that_is_denied(use, start_daemon):
    daemon = use(start_daemon(first_call="wait", allow_slower=True))
    x = torch.randn(5, 128, device="cuda")
    ovd.torch.rms_norm(x)
    assert daemon.ovctl.json("deny", "add", "rms_norm.cuda", "n=1")["holders"] == []
    graph, y = capture(lambda: ovd.torch.rms_norm(x))
    assert counts() == {"leased": 2}
    (client,) = daemon.ovctl.json("clients")
    assert [kernel["override"] for kernel in client["captured"]] == ["rms_norm.cuda"]

    holders = daemon.ovctl.json("deny", "add", "rms_norm.cuda", "n=128")["holders"]
    assert [holder["pid"] for holder in holders] == [os.getpid()]
    ovd.torch.rms_norm(x)
    assert counts() == {"stock": 1, "operator": 1}
    assert_replays_right(graph, x, y)
    use(None)
    assert_replays_right(graph, x, y)


def test_the_compilers_own_graphs(serving):
    layer = torch.compile(
        lambda x: ovd.torch.rms_norm(x * 2), fullgraph=True, mode="reduce-overhead"
    )
    for _ in range(5):
        x = torch.randn(8, 128, device="cuda")
        assert_near(layer(x), exact_norm(x * 2))
    calls = counts()
    assert calls.keys() == {"leased"}
    assert calls["leased"] < 5
