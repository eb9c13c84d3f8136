"""Threads, streams and processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import ovd.torch
from harness import both_backends
from harness.shim import assert_near, counts, exact_norm


@both_backends
@pytest.mark.parametrize("route", ["leased", "isolated"])
def test_threads(use, start_daemon, device, route):
    use(start_daemon(first_call="wait", allow_slower=True, run=route))
    ovd.torch.enable()

    def work(x):
        stream = torch.cuda.Stream() if x.is_cuda and len(x) % 2 else None
        with torch.cuda.stream(stream):
            for turn in range(20):
                assert_near(F.rms_norm(x + turn, (64,), eps=1e-6), exact_norm(x + turn))

    inputs = [torch.randn(rows, 64).to(device) for rows in range(9, 17)]
    with ThreadPoolExecutor(len(inputs)) as pool:
        list(pool.map(work, inputs))
    assert counts() == {route: 160}


@pytest.mark.gpu
def test_a_threads_first_use_of_the_gpu(hooked):
    x = torch.randn(4, 64, device="cuda")
    F.rms_norm(x, (64,), eps=1e-6)
    with ThreadPoolExecutor(1) as pool:
        assert_near(pool.submit(F.rms_norm, x, (64,), eps=1e-6).result(), exact_norm(x))
    assert counts() == {"leased": 2}


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["leased", "isolated"])
def test_a_call_keeps_its_place_in_a_side_stream(use, start_daemon, route):
    use(start_daemon(first_call="wait", allow_slower=True, run=route))
    ovd.torch.enable()
    x, late = torch.zeros(512, 1024, device="cuda"), torch.randn(512, 1024, device="cuda")
    F.rms_norm(x, (1024,), eps=1e-6)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.copy_(late)
        y = F.rms_norm(x, (1024,), eps=1e-6).clone()
        x.zero_()
    torch.cuda.synchronize()
    assert_near(y, exact_norm(late))
    assert counts() == {route: 2}


@both_backends
@pytest.mark.parametrize("route", ["leased", "isolated"])
def test_both_sides_of_a_fork_are_served(run_script, start_daemon, device, route):
    done = run_script(
        """
        import os, sys
        import torch

        threads = os.listdir("/proc/self/task")
        import ovd.torch
        assert os.listdir("/proc/self/task") == threads
        ovd.torch.enable()
        device, route = sys.argv[1:]
        torch.set_num_threads(1)

        def work(seed):
            ovd.torch.stats(reset=True)
            x = torch.randn(8, 64, generator=torch.manual_seed(seed)).to(device)
            exact = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
            for _ in range(100):
                torch.testing.assert_close(torch.rms_norm(x, (64,), eps=1e-6), exact)
            assert ovd.torch.stats()["rms_norm"][route] == 100

        # CUDA itself does not survive a fork once it has started.
        if device == "cpu":
            work(0)
        child = os.fork()
        work(child)
        if child:
            assert os.waitpid(child, 0)[1] == 0
        """,
        start_daemon(first_call="wait", allow_slower=True, run=route),
        device,
        route,
        env={"PYTORCH_ALLOC_CONF": "expandable_segments:True"},
    )
    assert done.returncode == 0, done.stderr
