"""The fork server and its workers: deadlines, deaths, and what they leave behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import ovd.torch
from harness import PATIENCE_S, both_backends, processes, wait_until
from harness.guard_processes import await_pids, denials_of, is_gone, living
from ovd.torch._guard.workers.trials import Trials

X = torch.arange(32.0).view(4, 8)


@pytest.fixture
def shared_options():
    rules = [
        {"match": {"op": "slow_compile"}, "compile_timeout": "2s"},
        {"match": {"op": "large_compile"}, "compile_memory": "128MiB"},
    ]
    return {"first_call": "wait", "allow_slower": True, "launch_timeout": "1s", "rules": rules}


def doubling(name, before):
    """A guard whose kernel first calls `before`."""

    def kernel(x):
        before()
        return x + x

    return ovd.torch.guard(kernel, lambda x: 2 * x, name=name)


def denial_for(daemon, name, before, device="cpu"):
    x = X.to(device)
    assert torch.equal(doubling(name, before)(x), 2 * x)
    assert not ovd.torch.stats()[name]["leased"]
    (denial,) = denials_of(daemon, name)
    return denial


def blocking_once(path):
    """At its first call in any process it starts a child, writes both pids, and waits."""

    def before():
        if not os.path.exists(path):
            child = subprocess.Popen(["sleep", "60"], start_new_session=True)
            Path(path).write_text(f"{os.getpid()} {child.pid}\n")
            while not os.path.exists(f"{path}.go"):
                time.sleep(0.01)

    return before


@both_backends
def test_a_worker_starts_with_pytorchs_slow_imports_done(serving, device):
    job = os.getpid()
    for name in ("cold", "warm"):
        wait_until(lambda: not living("ovd-worker"), "the last worker to exit")
        started = time.monotonic()
        doubling(name, lambda: os.getpid() == job or sys.modules["torch._dynamo"])(X.to(device))
        print(f"{name}: proven in {time.monotonic() - started:.2f} s")
        assert ovd.torch.stats()[name]["leased"] == 1


@both_backends
def test_a_slow_compile_is_denied_with_its_stack_and_output(serving, device, tmp_path, capfd):
    pids = str(tmp_path / "pids")

    def run_compiler():
        print("unrolling a long loop")
        compiler = subprocess.Popen(["sleep", "60"], start_new_session=True)
        Path(pids).write_text(f"{os.getpid()} {compiler.pid}\n")
        compiler.wait()

    denial = denial_for(serving, "slow_compile", run_compiler, device)
    assert denial.reason == "compile_timeout"
    assert "in run_compiler" in denial.evidence
    assert "unrolling a long loop" in denial.evidence
    assert "compiler.wait()" in denial.script
    assert all(map(is_gone, await_pids(Path(pids))))
    assert "unrolling" not in "".join(capfd.readouterr())


def test_a_compiler_that_takes_too_much_memory_is_denied(serving):
    hog = "import time; held = b'x' * (256 << 20); time.sleep(60)"
    python = sys.executable
    denial = denial_for(serving, "large_compile", lambda: subprocess.run([python, "-c", hog]))
    assert denial.reason == "compile_memory"


def test_a_hang_after_the_first_call_is_a_launch_timeout(serving):
    calls = []

    def spin_at_the_second_call():
        calls.append(None)
        while len(calls) == 2:
            pass

    denial = denial_for(serving, "second_call_hangs", spin_at_the_second_call)
    assert denial.reason == "launch_timeout"
    assert "in spin_at_the_second_call" in denial.evidence


@pytest.mark.gpu
def test_a_hang_on_the_gpu_in_a_first_call_is_a_launch_timeout(use, start_daemon):
    daemon = use(start_daemon(first_call="wait", compile_timeout="2s"))

    def kernel(x):
        y = x + x
        torch.cuda._sleep(12 * 10**9)
        return y

    ovd.torch.guard(kernel, lambda x: 2 * x, name="gpu_hang")(X.cuda())
    assert [denial.reason for denial in denials_of(daemon, "gpu_hang")] == ["launch_timeout"]


@pytest.mark.parametrize(
    ("name", "before", "detail"),
    [
        ("segfault", lambda: ctypes.string_at(8), "Segmentation fault"),
        ("exits", lambda: os._exit(0), "exited with status 0"),
    ],
)
def test_a_crash_is_a_launch_fault(serving, name, before, detail):
    denial = denial_for(serving, name, before)
    assert denial.reason == "launch_fault"
    assert detail in denial.detail


def test_a_reference_that_crashes_in_the_worker_denies_nothing(serving):
    job = os.getpid()

    def reference(x):
        return 2 * x if os.getpid() == job else os.abort()

    guarded = ovd.torch.guard(lambda x: x + x, reference, name="bad_reference")
    assert torch.equal(guarded(X), 2 * X)
    assert ovd.torch.stats()["bad_reference"]["reasons"] == {"pending": 1}
    assert not denials_of(serving, "bad_reference")


def test_a_worker_has_the_jobs_present_environment_and_none_of_its_descriptors(
    serving, tmp_path, monkeypatch
):
    doubling("starts_the_server", lambda: None)(X)
    monkeypatch.setenv("KERNEL_MODE", "fast")
    monkeypatch.chdir(tmp_path)

    def describe_process():
        links = [os.path.realpath(entry) for entry in Path("/proc/self/fd").iterdir()]
        Path("seen").write_text(" ".join([os.environ["KERNEL_MODE"], *links]) + "\n")
        os._exit(1)

    with open(tmp_path / "jobs_file", "w") as file:
        os.set_inheritable(file.fileno(), True)
        denial_for(serving, "looks_around", describe_process)
    seen = (tmp_path / "seen").read_text()
    assert seen.startswith("fast ")
    assert "jobs_file" not in seen


@contextlib.contextmanager
def trial_in_progress(name, path, device="cpu"):
    """Gives the pids of the reaper, the server, the worker and its child. The call must pass."""
    guarded, x = doubling(name, blocking_once(str(path))), X.to(device)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(guarded, x)
        try:
            worker, child = await_pids(path)
            server = processes.find(worker).parent
            yield {
                "reaper": processes.find(server).parent,
                "server": server,
                "worker": worker,
                "child": child,
            }
        finally:
            Path(f"{path}.go").touch()
        assert torch.equal(call.result(), 2 * x)
    assert ovd.torch.warm(lambda: guarded(x))
    assert ovd.torch.stats()[name]["leased"]


@both_backends
@pytest.mark.parametrize("victim", ["worker", "server", "reaper"])
def test_killing_any_of_them_loses_nothing_and_leaves_nothing(serving, tmp_path, device, victim):
    with trial_in_progress(f"kill_{victim}", tmp_path / "pids", device) as pids:
        os.kill(pids[victim], signal.SIGKILL)
        doomed = [pids["worker"], pids["child"]] if victim == "worker" else pids.values()
        wait_until(lambda: all(map(is_gone, doomed)), "the processes to end")
    assert not denials_of(serving, f"kill_{victim}")


@both_backends
def test_a_trial_is_held_again_after_the_daemon_is_killed(use, start_daemon, tmp_path, device):
    daemon = use(start_daemon(first_call="wait", allow_slower=True))
    with trial_in_progress("kill_daemon", tmp_path / "pids", device) as pids:
        daemon.kill()
        wait_until(lambda: is_gone(pids["worker"]) and is_gone(pids["child"]), "the trial to end")
        daemon.start()


@pytest.mark.parametrize("stopped", [["worker"], ["server", "worker"]], ids=["worker", "all"])
def test_time_for_which_a_trial_is_stopped_does_not_count(use, start_daemon, tmp_path, stopped):
    daemon = use(start_daemon(first_call="wait", allow_slower=True, compile_timeout="1500ms"))
    with trial_in_progress("stopped", tmp_path / "pids") as pids:
        for name in stopped:
            os.kill(pids[name], signal.SIGSTOP)
        time.sleep(1.8)
        for name in stopped:
            os.kill(pids[name], signal.SIGCONT)
        time.sleep(0.1)
    assert not denials_of(daemon, "stopped")


JOB = """
    import os, signal, subprocess, sys, time
    import torch, ovd.torch

    def kernel(x):
        if len(x) > 4:
            child = subprocess.Popen(["sleep", "60"], start_new_session=True)
            with open("pids", "w") as file:
                print(os.getpid(), child.pid, file=file)
            child.wait()
        return x + x

    print("main ran", flush=True)
    double = ovd.torch.guard(kernel, lambda x: 2 * x, name="in_a_job")
    double(torch.ones(4, 8))
    try:
        os.wait()
    except ChildProcessError:
        print("no children", flush=True)
    if not os.fork():
        double(torch.ones(4, 16))
        print("child leased", ovd.torch.stats()["in_a_job"]["leased"], flush=True)
        os._exit(0)
    os.wait()
    signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
    double(torch.ones(64, 8))
"""


def test_a_job_is_not_disturbed_and_takes_every_process_with_it(serving, tmp_path):
    (tmp_path / "job.py").write_text(textwrap.dedent(JOB))
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", "job.py"],
        env={**os.environ, "OVD_SOCKET": str(serving.socket)},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    ) as job:
        try:
            lines = [job.stdout.readline() for _ in range(3)]
            assert lines == ["main ran\n", "no children\n", "child leased 1\n"]
            worker, child = await_pids(tmp_path / "pids")
            server = processes.find(worker).parent
            started = [processes.find(server).parent, server, worker, child]
            os.killpg(job.pid, signal.SIGINT)
            assert job.stdout.readline() == "interrupted\n"
            assert not any(map(is_gone, started))
        finally:
            job.kill()
        assert job.communicate(timeout=PATIENCE_S)[0] == ""
    wait_until(lambda: all(map(is_gone, started)), "the job's processes to end")


def test_a_server_that_cannot_start_says_why(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:1])
    with contextlib.closing(Trials(None)) as trials:
        trouble = wait_until(lambda: trials.start() or trials.trouble(), "the trouble")
    assert "cannot start: ModuleNotFoundError: No module named" in trouble
