"""Under the default policy, beside a job that leaves little of the GPU free."""

import contextlib
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import ovd.torch
from harness import wait_until
from harness.shim import assert_near, counts, served_by

pytestmark = pytest.mark.gpu(sm=90)
GIB, BF16 = 1 << 30, torch.bfloat16
# Experts, and the rows and columns of each one's gate and up projections.
EXPERTS = {"qwen3-235b": (128, 3072, 4096), "deepseek-v3": (256, 4096, 7168)}
TOKENS = 32768


@pytest.fixture(autouse=True)
def _give_memory_back():
    """Before each test too, as an earlier one may have left its peak in PyTorch's cache."""
    torch.cuda.empty_cache()
    yield
    torch.cuda.empty_cache()


def free_bytes():
    return torch.cuda.mem_get_info()[0]


@contextlib.contextmanager
def leaving_free(spare_bytes):
    """Fills the GPU but for that, and gives a list of what is found to be free meanwhile."""
    ballast = torch.empty(free_bytes() - spare_bytes, dtype=torch.uint8, device="cuda")
    seen, done = [free_bytes()], threading.Event()

    def watch():
        while not done.wait(0.001):
            seen.append(free_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()
        del ballast


@pytest.mark.parametrize(
    ("model", "spare_gib"), [("qwen3-235b", 1.0), ("qwen3-235b", 4.0), ("deepseek-v3", 1.5)]
)
def test_real_experts_are_proven_with_both_gradients_in_under_1_gib(use, daemon, model, spare_gib):
    use(daemon)
    groups, n, k = EXPERTS[model]
    x = torch.randn(TOKENS, k, device="cuda", dtype=BF16, requires_grad=True)
    weights = torch.randn(groups, n, k, device="cuda", dtype=BF16, requires_grad=True)
    dy = torch.randn(TOKENS, n, device="cuda", dtype=BF16)
    offs = torch.arange(1, groups + 1, device="cuda", dtype=torch.int32) * (TOKENS // groups)

    def step():
        return torch.autograd.grad(torch._grouped_mm(x, weights.mT, offs), (x, weights), dy)

    # The allocator keeps what this takes, so the job needs no more.
    wanted = [each[-1].clone() for each in step()]
    step()
    ovd.torch.enable()
    started = time.monotonic()
    with leaving_free(int(spare_gib * GIB)) as seen:
        assert ovd.torch.warm(step)
        ovd.torch.stats(reset=True)
        got = step()
        assert served_by("grouped_gemm") == {"grouped_gemm.hopper": 3}
    print(f"{time.monotonic() - started:.1f} s, and {(seen[0] - min(seen)) >> 20} MiB at most")
    assert seen[0] - min(seen) < GIB
    for mine, stock in zip(got, wanted, strict=True):
        assert_near(mine[-1], stock)


def test_an_executor_beside_the_trials_stays_within_it_too(use, start_daemon):
    daemon = use(start_daemon(run="isolated"))
    small, large = (torch.ones(rows, 4096, device="cuda", dtype=BF16) for rows in (8, 262144))
    torch.empty_like(large)
    assert ovd.torch.warm(lambda: ovd.torch.rms_norm(small))
    daemon.restart()
    with leaving_free(16 * GIB) as seen:
        # The executor starts while a trial has all the memory that it may.
        ovd.torch.rms_norm(large)
        wait_until(lambda: seen[0] - seen[-1] > 600 << 20, "the trial to take its memory")
        assert ovd.torch.warm(lambda: ovd.torch.rms_norm(small))
        assert seen[0] - min(seen) < GIB
        # The copies of a large call do not outlast it.
        ovd.torch.rms_norm(large)
        wait_until(lambda: seen[0] - free_bytes() < GIB, "the copies to go", timeout=1)
    assert counts()["isolated"] == 3


def test_an_unchanged_script_trains_a_checkpointed_moe_on_a_full_gpu(use, daemon):
    script = Path(__file__).with_name("scripts") / "train_moe.py"

    def train(*launcher):
        done = subprocess.run(
            [sys.executable, *launcher, script], env=daemon.env, capture_output=True, text=True
        )
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        return json.loads(done.stdout), done.stderr

    (stock, _), (ours, log) = train(), train("-m", "ovd.torch", "--stats")
    assert max(stock["least_free"], ours["least_free"]) < 2 * GIB
    assert ours["losses"] == pytest.approx(stock["losses"], abs=0.01)
    assert ours["losses"][-1] < ours["losses"][0] - 0.5
    stats = json.loads(log.split("ovd: stats: ")[1])
    for override in ("rms_norm.cuda", "rms_norm_backward.cuda", "grouped_gemm.hopper"):
        calls = stats[override.split(".")[0]]
        assert calls["served_by"].keys() == {override}
        assert calls["leased"] > 2 * calls["stock"]
