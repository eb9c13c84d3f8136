"""
One pass through everything that needs a GPU: each shipped kernel, trials, a hang, a fault, leases,
a graph, a guard and a patched model, and then speed against aten. `./dev gpu-smoke` runs this file.
"""

import copy
import statistics

import pytest
import torch
import torch.nn.functional as F

import ovd.torch
from harness.rms_norm import RmsNorm
from harness.shim import (
    assert_near,
    assert_prenorm_near,
    assert_same_gradients,
    capture,
    counts,
    exact_gemm,
    exact_norm,
    is_hopper,
    leaves,
    qwen3_moe,
    served_by,
    train,
)
from harness.shim_fp8 import Product
from harness.wire import verdict

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16

# The share of aten's speed that a shipped kernel must reach. The margin is for a noisy machine.
LEAST_SPEED = 0.9


def run_leased(step, **kernels):
    """Waits for the trials of `step`, and runs it. `kernels` names what must serve each op."""
    assert ovd.torch.warm(step)
    ovd.torch.stats(reset=True)
    result = step()
    stats = ovd.torch.stats(reset=True)
    for op, kernel in kernels.items():
        assert stats[op]["leased"] > 0, stats[op]
        assert stats[op]["served_by"] == {kernel: stats[op]["leased"]}, stats[op]
    return result


def best_gemm():
    return "grouped_gemm.hopper" if is_hopper() else "grouped_gemm.portable"


@pytest.mark.parametrize(
    ("faulty", "reason"),
    [
        ("unwritten_tail", "wrong_result"),
        ("always_spin", "launch_timeout"),
        ("always_fault", "launch_fault"),
    ],
)
def test_a_trial_denies_a_bad_kernel(start_daemon, faulty, reason):
    client = start_daemon(faulty=faulty, launch_timeout="2s").connect()
    assert verdict(RmsNorm(client, (64, 67)).run(wait=True)) == ("reference", reason)
    assert [(denial.reason, denial.live) for denial in client.denials()] == [(reason, False)]


@pytest.mark.parametrize(
    ("faulty", "reason"), [("spin", "launch_timeout"), ("fault", "launch_fault")]
)
def test_the_reference_answers_after_a_failure_on_live_data(start_daemon, faulty, reason):
    daemon = start_daemon(faulty=faulty, launch_timeout="2s")
    client = daemon.connect()
    assert RmsNorm(client, (4, 64)).run(wait=True).served_by == daemon.faulty
    assert verdict(RmsNorm(client, (4, 64), magic=True).run(wait=True)) == ("reference", reason)
    assert [(denial.reason, denial.live) for denial in client.denials()] == [(reason, True)]


# A row for a part of a warp, for a block at an odd width, and for a cluster of blocks.
@pytest.mark.parametrize("width", [128, 4099, 65536])
def test_norm_and_its_backward(serving, width):
    x, weight = leaves("cuda", BF16, (33, width), (width,))

    def step():
        y = ovd.torch.rms_norm(x, weight)
        torch.autograd.grad(y, (x, weight), torch.ones_like(y))

    run_leased(step, rms_norm="rms_norm.cuda", rms_norm_backward="rms_norm_backward.cuda")
    y, exact = ovd.torch.rms_norm(x, weight), exact_norm(x, weight)
    assert_near(y, exact)
    assert_same_gradients(y, exact, (x, weight))


@pytest.mark.parametrize(
    "kernel", [pytest.param("hopper", marks=pytest.mark.gpu(sm=90)), "portable"]
)
def test_grouped_gemm_in_bf16_and_fp8(use, start_daemon, kernel):
    name, ends = f"grouped_gemm.{kernel}", [5, 5, 200, 300]
    use(start_daemon(use=[name], allow_slower=True))
    a, b = (torch.randn(size, device="cuda", dtype=BF16) for size in [(300, 256), (4, 256, 136)])
    offs = torch.tensor(ends, dtype=torch.int32, device="cuda")
    fp8 = [Product("cuda", "m", scaling, 70, 136, 272, [5, 5, 67]) for scaling in ("row", "block")]

    def step():
        return ovd.torch.grouped_gemm(a, b, offs), *(product.run() for product in fp8)

    out, *fp8_outs = run_leased(step, grouped_gemm=name)
    assert_near(out, exact_gemm(a, b, ends))
    for product, fp8_out in zip(fp8, fp8_outs, strict=True):
        product.check(fp8_out)


def test_prenorm_gemm(serving):
    a, b = torch.randn(130, 4096, device="cuda", dtype=BF16), torch.randn(24, 4096, device="cuda")
    results = run_leased(lambda: ovd.torch.prenorm_gemm(a, b), prenorm_gemm="prenorm_gemm.cuda")
    assert_prenorm_near(results, a, b)


def test_a_graph_replays_a_leased_kernel_on_new_data(serving):
    x = torch.randn(33, 128, device="cuda", dtype=BF16)
    assert ovd.torch.warm(lambda: ovd.torch.rms_norm(x))
    ovd.torch.stats(reset=True)
    graph, y = capture(lambda: ovd.torch.rms_norm(x))
    assert served_by("rms_norm") == {"rms_norm.cuda": 1}
    x.normal_()
    graph.replay()
    assert_near(y, exact_norm(x))


def test_a_ban_revokes_a_lease(use, start_daemon):
    daemon = use(start_daemon(allow_slower=True))
    x = torch.randn(33, 128, device="cuda", dtype=BF16)
    run_leased(lambda: ovd.torch.rms_norm(x), rms_norm="rms_norm.cuda")
    daemon.ovctl("deny", "add", "rms_norm.cuda")
    assert_near(ovd.torch.rms_norm(x), exact_norm(x))
    assert counts() == {"stock": 1, "operator": 1}


@pytest.mark.parametrize(("slope", "kernel"), [(2.0, "double"), (2.1, "reference")])
def test_a_guard_needs_the_right_gradient(serving, slope, kernel):
    def double(x):
        return 2 * x.detach() + slope * (x - x.detach())

    guarded = ovd.torch.guard(double, lambda x: 2 * x)
    x = torch.randn(33, 128, device="cuda", requires_grad=True)
    assert ovd.torch.warm(lambda: guarded(x))
    (gradient,) = torch.autograd.grad(guarded(x).sum(), x)
    assert served_by("double") == {kernel: 2}
    assert gradient.eq(2).all()


def test_a_patched_model_follows_stocks_loss(serving):
    sizes = {"hidden_size": 512, "num_attention_heads": 4, "moe_intermediate_size": 256}
    stock = qwen3_moe("cuda", layers=2, num_experts=8, num_experts_per_tok=2, **sizes)
    model, ids = copy.deepcopy(stock), torch.randint(4096, (2, 256), device="cuda")
    ovd.torch.patch(model)

    def step():
        model(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    run_leased(
        step,
        rms_norm="rms_norm.cuda",
        rms_norm_backward="rms_norm_backward.cuda",
        grouped_gemm=best_gemm(),
    )
    assert train(model, ids, 5) == pytest.approx(train(stock, ids, 5), rel=0.01)


def speed_over_aten(name, ours, atens):
    """The ratio of median times on the GPU, from graphs of ten calls that take turns."""
    atens()
    graphs = [capture(lambda call=call: [call() for _ in range(10)])[0] for call in (ours, atens)]
    times = [], []
    for _ in range(9):
        for graph, milliseconds in zip(graphs, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            milliseconds.append(start.elapsed_time(end))
    our_us, aten_us = (100 * statistics.median(each) for each in times)
    print(f"speed: {name}: ovd {our_us:.1f} µs, aten {aten_us:.1f} µs, {aten_us / our_us:.2f}x")
    return aten_us / our_us


def test_norm_speed(serving):
    x, dy = torch.randn(2, 8192, 4096, device="cuda", dtype=BF16)
    weight, aten = torch.randn(4096, device="cuda", dtype=BF16), torch.ops.aten
    _, rstd = aten._fused_rms_norm(x, [4096], weight, 1e-6)

    def forward():
        return ovd.torch.rms_norm(x, weight)

    def backward():
        return torch.ops.ovd.rms_norm_backward(
            dy, x, rstd[:, 0], weight, None, 0.0, dx=True, dweight=BF16, dbias=None
        )

    def aten_backward():
        return aten._fused_rms_norm_backward(dy, x, [4096], rstd, weight, [True, True])

    run_leased(forward, rms_norm="rms_norm.cuda")
    run_leased(backward, rms_norm_backward="rms_norm_backward.cuda")
    assert (
        speed_over_aten("rms_norm", forward, lambda: F.rms_norm(x, (4096,), weight, 1e-6))
        > LEAST_SPEED
    )
    assert speed_over_aten("rms_norm_backward", backward, aten_backward) > LEAST_SPEED


@pytest.mark.gpu(sm=90)
def test_grouped_gemm_speed(serving):
    a = torch.randn(32768, 2048, device="cuda", dtype=BF16)
    b = torch.randn(32, 1536, 2048, device="cuda", dtype=BF16).mT
    offs = torch.arange(1, 33, device="cuda", dtype=torch.int32) * 1024

    def ours():
        return ovd.torch.grouped_gemm(a, b, offs)

    run_leased(ours, grouped_gemm="grouped_gemm.hopper")
    assert (
        speed_over_aten("grouped_gemm", ours, lambda: torch._grouped_mm(a, b, offs)) > LEAST_SPEED
    )


def test_prenorm_gemm_speed(serving):
    a, b = torch.randn(4096, 7168, device="cuda", dtype=BF16), torch.randn(24, 7168, device="cuda")

    def ours():
        return ovd.torch.prenorm_gemm(a, b)

    def atens():
        wide = a.float()
        return wide @ b.T, wide.square().sum(-1)

    run_leased(ours, prenorm_gemm="prenorm_gemm.cuda")
    assert speed_over_aten("prenorm_gemm", ours, atens) > LEAST_SPEED
