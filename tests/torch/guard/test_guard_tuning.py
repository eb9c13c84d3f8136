"""A job's autotuners take the configuration that a trial chose."""

import json

import pytest
import torch

from harness import both_backends
from ovd.torch._guard.functions import tuning
from ovd.torch._guard.guard import guard_library

triton = pytest.importorskip("triton")


class Launcher:
    """Takes the place of a compiled function, under Triton's own autotuner."""

    arg_names = ("x", "n", "BLOCK")

    def __init__(self, fastest, **options):
        self.fn, self.blocks, self.benchmarks, self._fastest = lambda: None, [], 0, fastest
        configs = [triton.Config({"BLOCK": block}) for block in (16, 32, 64)]
        self._tuner = triton.autotune(configs, do_bench=self._time, **options)(self)

    def run(self, x, n, BLOCK, **options):
        self.blocks.append(BLOCK)

    def _time(self, launch, quantiles):
        self.benchmarks += 1
        launch()
        return [float(self.blocks.pop() != self._fastest)]

    def launch(self, *counts):
        for count in counts:
            self._tuner[(1,)](torch.empty(count, 8), n=count)


def trial(launcher, *counts):
    with tuning.pin_first():
        launcher.launch(*counts)
        return json.loads(json.dumps(tuning.record()))


@pytest.fixture(autouse=True)
def restart():
    def forget():
        with tuning.pin_first():
            pass

    yield forget
    forget()


def test_every_count_of_a_class_gets_the_tried_configuration(restart):
    worker, job = Launcher(32, key=["n"]), Launcher(64, key=["n"])
    notes = trial(worker, 100, 128, 65)
    assert (worker.blocks, worker.benchmarks) == ([32] * 3, 3)

    restart()
    tuning.adopt(notes, "m=77")
    job.launch(77, 100, 128)
    assert (job.blocks, job.benchmarks) == ([32] * 3, 0)
    job.launch(500)
    assert (job.blocks[-1], job.benchmarks) == (64, 3)


@pytest.mark.filterwarnings("ignore:ovd")
def test_inside_a_guard_a_size_that_was_not_tried_gets_the_nearest_choice(restart, use):
    notes, job = trial(Launcher(32, key=["n"]), 100), Launcher(64, key=["n"])
    restart()
    tuning.adopt(notes, "m=100")
    # With no daemon, a library's kernel runs.
    guard_library(lambda x: job.launch(len(x)), abs, name="tuned")(torch.empty(500))
    assert (job.blocks, job.benchmarks) == ([32], 0)


def test_classes_that_share_a_tuners_key_keep_their_own_choices(restart):
    small, large = trial(Launcher(16, key=[]), 65, 128), trial(Launcher(32, key=[]), 513, 1024)
    restart()
    job = Launcher(64, key=[])
    job.launch(100)
    tuning.adopt(small, "m=100")
    tuning.adopt(large, "m=1000")
    job.launch(100, 1000, 100)
    assert job.blocks == [64, 16, 32, 16]


def test_a_configuration_that_is_pruned_for_a_size_does_not_run(restart):
    def prune(configs, named, n, **_):
        return [each for each in configs if each.kwargs["BLOCK"] <= n]

    options = {"key": ["n"], "prune_configs_by": {"early_config_prune": prune}}
    worker, job = Launcher(64, **options), Launcher(32, **options)
    notes = trial(worker, 64, 33)
    restart()
    tuning.adopt(notes, "m=64")
    job.launch(64, 40)
    assert job.blocks == worker.blocks == [64, 16]
    assert not job.benchmarks


JOB = """
    import sys, torch, triton, triton.language as tl, ovd.torch

    benchmarks, compiles = [], []
    triton.knobs.compilation.listener = lambda cache_hit, **_: compiles.append(not cache_hit)

    def time(launch, quantiles):
        launch()
        benchmarks.append(1)
        return [-len(benchmarks)]

    def tuned(function):
        configs = [triton.Config({"BLOCK": block}) for block in (512, 1024)]
        return triton.autotune(configs, key=["n"], do_bench=time)(triton.jit(function))

    @tuned
    def forward(x, y, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + i, tl.load(x + i, mask=i < n) * 2, mask=i < n)

    @tuned
    def backward(x, y, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)

    def launch(kernel, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
        return y

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launch(forward, x))
        backward = staticmethod(lambda ctx, dy: launch(backward, dy))

    double = ovd.torch.guard(Double.apply, lambda x: x * 2)
    for rows in (100, 77, 128):
        x = torch.randn(rows, 3, device=sys.argv[1], requires_grad=True)
        double(x).backward(x.detach())
        assert torch.equal(x.grad, 2 * x)
    blocks = [each.best_config.kwargs["BLOCK"] for each in (forward, backward)]
    print(ovd.torch.stats()["Double"]["leased"], len(benchmarks), sum(compiles), blocks)
"""


@both_backends
def test_a_job_neither_benchmarks_nor_compiles(serving, run_script, device, tmp_path):
    env = {"TRITON_INTERPRET": str(int(device == "cpu")), "TRITON_CACHE_DIR": str(tmp_path)}
    job = run_script(JOB, serving, device, env=env)
    assert job.stdout == "3 0 0 [1024, 1024]\n", job.stderr
