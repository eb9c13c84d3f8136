"""A guard's trial never takes memory that its job needs."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import ovd.torch
from harness import wait_until
from harness.guard_processes import await_pids, denials_of, is_gone, living
from ovd.torch._guard.guard import guard_library
from ovd.torch._guard.workers import memory_gate

GIB = 1 << 30

# Takes the trial's slot as a worker does. Its parent reaps it, as the fork server would.
HOLDER = """
import fcntl, os, struct, sys, time
page, needs_wait = map(int, sys.argv[1:])
if not os.fork():
    fcntl.lockf(page, fcntl.LOCK_EX, 1, 16)
    os.pwrite(page, struct.pack("qq", os.getpid(), needs_wait), 16)
    print(os.getpid(), flush=True)
    sys.stdin.read()
    os._exit(0)
os.wait()
"""


@pytest.fixture
def shared_options():
    return {"first_call": "reference", "allow_slower": True}


@pytest.fixture
def empty_cache():
    """Earlier tests' workers and tensors would give memory back in the middle of this one."""
    wait_until(lambda: not living("ovd-worker"), "the workers to exit")
    torch.cuda.empty_cache()
    yield
    torch.cuda.empty_cache()


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("needs_wait", [False, True])
def test_the_end_of_a_wait_evicts_only_a_worker_that_counted_on_it(use, needs_wait):
    gate = memory_gate.gate()
    command = [sys.executable, "-c", HOLDER, str(gate.page), str(int(needs_wait))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, pass_fds=[gate.page], **pipes) as parent:
        with gate.waiting():
            holder = int(parent.stdout.readline())
        assert is_gone(holder) == needs_wait
    os.pwrite(gate.page, bytes(16), 16)


def test_the_hook_is_installed_wherever_pytorch_has_cuda(use):
    assert memory_gate.gate().evicts() == bool(torch.version.cuda)


def test_a_call_beyond_trial_memory_stays_pending(use, start_daemon):
    daemon = use(start_daemon(first_call="wait", trial_memory="16MiB"))
    guarded = ovd.torch.guard(lambda x: x + x, lambda x: 2 * x, name="too_large")
    guarded(torch.ones(2048, 4096))
    assert ovd.torch.stats()["too_large"]["reasons"] == {"pending": 1}
    assert not denials_of(daemon, "too_large")


def test_a_trial_that_keeps_lacking_memory_is_put_off_until_the_policy_changes(use, start_daemon):
    job = os.getpid()

    def kernel(x):
        if os.getpid() != job:
            time.sleep(0.2)
            raise MemoryError
        return x + x

    def trials():
        guarded(x)
        return daemon.ovctl.json("status")["counters"]["trials"]

    daemon, x = use(start_daemon(first_call="reference")), torch.ones(8, 8)
    guarded = guard_library(kernel, lambda x: 2 * x, name="futile")
    wait_until(lambda: trials() == 3, "three trials", 60)
    # The daemon's third backoff lasts 4 s.
    end = time.monotonic() + 6
    while time.monotonic() < end:
        assert trials() == 3
    ovd.torch.stats(reset=True)
    guarded(x)
    assert ovd.torch.stats()["futile"]["stock"] == 1
    daemon.change(trial_memory="1GiB")
    wait_until(lambda: trials() == 4, "a trial under the new policy")


@pytest.mark.parametrize("needs_grad", [True, False])
def test_a_library_s_kernel_runs_on_while_its_trial_is_held_again(
    use, start_daemon, tmp_path, needs_grad
):
    job, attempts, end = os.getpid(), tmp_path / "attempts", tmp_path / "end"

    def kernel(x):
        if os.getpid() != job and not attempts.exists():
            raise MemoryError
        while os.getpid() != job and not end.exists():
            attempts.write_text("held again")
            time.sleep(0.01)
        return x + x

    def route():
        ovd.torch.stats(reset=True)
        guarded(x)
        counts = ovd.torch.stats()["retried"]
        return next(each for each in ("stock", "leased", "reference") if counts[each])

    use(start_daemon(allow_slower=True))
    guarded = guard_library(kernel, lambda x: 2 * x, name="retried")
    x = torch.ones(8, 8, requires_grad=needs_grad)
    wait_until(lambda: route() == "stock", "the first trial's end")
    attempts.write_text("")
    routes = set()
    wait_until(lambda: routes.add(route()) or attempts.read_text(), "the second trial")
    assert routes | {route()} == {"stock"}
    end.touch()
    wait_until(lambda: route() == "leased", "the proof")


@pytest.mark.gpu
def test_a_large_trial_is_evicted_when_the_job_needs_its_memory(serving, empty_cache, tmp_path):
    pids = str(tmp_path / "pids")

    def kernel(x):
        if not os.path.exists(pids):
            Path(pids).write_text(f"{os.getpid()}\n")
            time.sleep(20)
        return x + x

    guarded = ovd.torch.guard(kernel, lambda x: 2 * x, name="large")
    x = torch.ones(65536, 8192, device="cuda")
    x + x
    alone = free_bytes()
    guarded(x)
    (worker,) = await_pids(Path(pids))
    assert alone - free_bytes() > 2 * GIB

    started = time.monotonic()
    ballast = take(alone - GIB)
    print(f"the allocation took {time.monotonic() - started:.2f} s")
    assert is_gone(worker)

    del ballast
    torch.cuda.empty_cache()
    wait_until(lambda: ovd.torch.warm(lambda: guarded(x)), "the trial to be held again")
    guarded(x)
    assert ovd.torch.stats()["large"]["leased"]
    assert not denials_of(serving, "large")


@pytest.mark.gpu
def test_a_small_call_is_proven_in_under_1_gib_beside_a_full_gpu(serving, empty_cache):
    guarded = ovd.torch.guard(lambda x, w: x @ w, lambda x, w: (w.T @ x.T).T, name="small")
    x, w = (torch.randn(512, 256, device="cuda"), torch.randn(256, 128, device="cuda"))
    x @ w, w.T @ x.T
    ballast = take(free_bytes() - 3 * GIB // 2)
    seen = [free_bytes()]

    def is_leased():
        seen.append(free_bytes())
        guarded(x, w)
        return ovd.torch.stats()["small"]["leased"]

    wait_until(is_leased, "the proof")
    print(f"the worker took {(seen[0] - min(seen)) >> 20} MiB")
    assert seen[0] - min(seen) < GIB
    del ballast
