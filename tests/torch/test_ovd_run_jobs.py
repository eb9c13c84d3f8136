"""PyTorch jobs under ovd-run, with no daemon running beforehand."""

import fcntl
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness import both_backends, wait_until
from ovd.torch import _build

TRAIN_FAMILY = Path(__file__).with_name("scripts") / "train_family.py"
TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)
ONE_NORM = "import torch; torch.rms_norm(torch.ones(2, 64), [64])"
SERVED_ONE = ["ovd: served 1 of 1 calls", "ovd:   rms_norm  1  served      by rms_norm.host"]


@pytest.fixture
def home(home, backend):
    _build.shim()
    home.write_policy("first_call: wait, allow_slower: true")
    # The package must come from ovd-run.
    home.env["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(os.pathsep)[2]
    if backend == "host":
        # The driver then shows no GPU, even to a daemon that ovd-run starts.
        home.env["CUDA_VISIBLE_DEVICES"] = "MIG-none"
    return home


def python(home, source):
    return sys.executable, home.write("job.py", textwrap.dedent(source))


def said(done):
    return [line for line in done.stderr.splitlines() if line.startswith("ovd:")]


def test_a_python_in_a_shell_script_is_served_and_reports_once(home):
    helper = "subprocess.run([sys.executable, '-c', 'import torch'])"
    job = f"import subprocess, sys; {ONE_NORM}; {helper}"
    script = home.write("job.sh", f'"$1" -c "print(1)"; cd /; "$1" -c "{job}"; exit 5')
    done = home.served("sh", script, sys.executable, status=5)
    assert (done.stdout, done.stderr.splitlines()) == ("1\n", SERVED_ONE)


@pytest.mark.parametrize(
    "first",
    [
        "import ovd.torch",
        "from importlib.util import find_spec; find_spec('torch')",
        "import asyncio; asyncio.run(asyncio.to_thread(__import__, 'torch.nn'))",
    ],
    ids=["ovd", "find_spec", "thread"],
)
def test_however_torch_is_first_imported(home, first):
    assert said(home.served(*python(home, f"{first}\n{ONE_NORM}"))) == SERVED_ONE


def test_a_library_that_is_importing_torch_is_patched_when_it_has_finished(home):
    source = """
        import transformers.modeling_utils, torch
        from transformers import LlamaConfig, LlamaModel
        config = LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        LlamaModel(config)(torch.tensor([[1, 2]]))
    """
    lines = said(home.served(*python(home, source)))
    assert lines[:2] == [
        "ovd: LlamaModel: patched 3 of 3 RMSNorm modules",
        "ovd: served 3 of 3 calls",
    ]


@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("gemma3", marks=pytest.mark.gpu)])
@both_backends
def test_torchrun_trains_with_stocks_loss(home, device, family):
    ranks = "--nproc-per-node=2"
    stock = home.run(*TORCHRUN, ranks, TRAIN_FAMILY, family, device)
    done = home.served(*TORCHRUN, ranks, TRAIN_FAMILY, family, device)

    losses = json.loads(stock.stdout)
    assert losses[-1] < losses[0]
    assert json.loads(done.stdout) == pytest.approx(losses, rel=5e-3)
    text = "\n".join(said(done))
    print(text, losses, done.stdout, sep="\n")
    assert (text.count("patched"), text.count("ovd: served")) == (1 + (family != "gemma3"), 1)
    served = set(re.findall(r"(\w+) +[\d,]+ +served +by", text))
    if device == "cuda":
        assert served >= {"rms_norm", "rms_norm_backward"}
        assert ("grouped_gemm" in served) == (family == "deepseek_v3")
    assert "rms_norm" in served


def test_a_job_with_no_calls_is_told_so_once(home):
    done = home.served(*TORCHRUN, "--nproc-per-node=2", home.write("job.py", "import torch"))
    (line,) = said(done)
    assert line.startswith("ovd: WARNING: NOTHING WAS SERVED: this process made no call")


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_of_ranks_that_a_script_starts_only_the_first_reports(home, method):
    source = f"""
        import torch, torch.distributed as dist

        def work(rank):
            dist.init_process_group("gloo", "file://{home.folder}/store", rank=rank, world_size=2)
            for _ in range(1 + rank):
                torch.rms_norm(torch.ones(2, 64), [64])
            dist.barrier()
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="{method}")
    """
    assert said(home.served(*python(home, source), env={"GLOO_SOCKET_IFNAME": "lo"})) == SERVED_ONE


def test_the_job_holds_the_daemon_from_its_import_and_restarts_one_that_has_left(home):
    source = f"""
        input()
        import torch
        print(flush=True)
        input()
        {ONE_NORM}
    """
    with home.spawn(home.ovd_run, *python(home, source), stdin=subprocess.PIPE) as job:
        wait_until(lambda: Path(f"/proc/{job.pid}/comm").read_text() != "ovd-run\n", "Python")
        home.stop_daemons()
        print(file=job.stdin, flush=True)
        job.stdout.readline()
        assert job.pid in [client["pid"] for client in home.ovctl.json("clients")]
        assert job.communicate("\n")[1].splitlines() == SERVED_ONE


def test_a_guards_trial_is_held_with_the_package_that_ovd_run_gave(home):
    source = """
        import torch, ovd.torch
        double = ovd.torch.guard(lambda x: x + x, lambda x: 2 * x, name="double")
        double(torch.ones(8))
    """
    assert said(home.served(*python(home, source)))[1].split()[1:4] == ["double", "1", "served"]


def test_ovd_disable_turns_all_of_it_off(home):
    source = """
        import os
        os.environ["OVD_DISABLE"] = "1"
        import torch, ovd.torch
        ovd.torch.enable()
        assert not ovd.torch.patch(torch.nn.Sequential(torch.nn.RMSNorm(2))).patched
        x = torch.ones(2)
        torch.rms_norm(x, [2])
        assert not ovd.torch.report().rows
        assert ovd.torch.guard(lambda x: 0 * x, lambda x: 2 * x, name="double")(x).sum() == 4
        assert ovd.torch.rms_norm(x, eps=0).tolist() == [1, 1]
        assert not ovd.torch.report().served
    """
    assert home.served(*python(home, source)).stderr == ""


def test_without_a_compiler_the_job_runs_as_stock_with_one_line(home):
    env = {"OVD_CACHE": home.folder / "cache", "CXX": "no-such-compiler"}
    (line,) = home.served(*python(home, ONE_NORM), env=env).stderr.splitlines()
    assert line.startswith("ovd: the job runs without ovd: ")
    assert "no-such-compiler" in line


@pytest.fixture
def held_compiler(home):
    """Variables for a compiler that waits for the file `go`, and then gives the tests' shim."""
    script = f"""\
        #!/bin/sh
        for _ in $(seq 1200); do [ -e {home.folder}/go ] && break; sleep 0.1; done
        while [ "$1" != -o ]; do shift; done
        cp {_build.shim()} "$2"
    """
    home.write_policy("allow_slower: true")
    home.write("c++", textwrap.dedent(script)).chmod(0o755)
    yield {"OVD_CACHE": home.folder / "cache", "CXX": home.folder / "c++"}
    home.write("go", "")
    # The compile holds this lock. It must see the file before the folder is removed.
    for path in home.folder.glob("cache/*.lock"):
        with open(path) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)


MIXTRAL = """
        import pathlib, time, torch, transformers, ovd.torch
        config = transformers.MixtralConfig(
            vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1, use_cache=False
        )
        model, ids = transformers.MixtralForCausalLM(config), torch.tensor([[1, 2]])
"""


def test_a_first_run_starts_at_once_and_is_served_when_the_shim_is_ready(home, held_compiler):
    source = """
        before = model(ids).logits
        assert not ovd.torch.report().served
        pathlib.Path("go").touch()
        while not ovd.torch.report().served:
            time.sleep(0.1)
            model(ids)
        ovd.torch.warm()
        ovd.torch.stats(reset=True)
        torch.testing.assert_close(model(ids).logits, before)
        torch.rms_norm(torch.ones(2, 64), [64])
        counts = ovd.torch.stats()
        assert counts["rms_norm"]["leased"] + counts["rms_norm"]["stock"] == 4
        assert counts["grouped_gemm"]["stock"] == 2
    """
    done = home.served(*python(home, MIXTRAL + source), env=held_compiler)
    assert "ovd was still compiling its shim" in done.stderr


def test_a_checkpointed_job_changes_only_at_a_step_that_leaves_nothing_to_recompute(
    home, held_compiler
):
    source = """
        from ovd.torch import _build
        model.gradient_checkpointing_enable()
        optimizer = torch.optim.SGD(model.parameters())
        loss = model(ids).logits.sum()
        pathlib.Path("go").touch()
        _build.shim()
        time.sleep(0.3)
        optimizer.step()
        model(ids)
        loss.backward()
        assert {row.outcome for row in ovd.torch.report().rows} == {"bypassed"}
        optimizer.step()
        model(ids).logits.sum().backward()
        assert ovd.torch.report().served
    """
    home.served(*python(home, MIXTRAL + source), env=held_compiler)


def test_under_first_call_wait_a_job_waits_for_the_shim(home, held_compiler):
    source = """
        import threading, pathlib, torch
        threading.Timer(1, pathlib.Path("go").touch).start()
        torch.nn.Sequential(torch.nn.RMSNorm(64))(torch.ones(2, 64))
    """
    home.write_policy("first_call: wait, allow_slower: true")
    assert said(home.served(*python(home, source), env=held_compiler)) == SERVED_ONE


def test_a_short_job_hears_of_the_last_compiles_failure(home, held_compiler):
    home.write(f"cache/{_build.shim().stem}.lock", "c++ failed:\nno C++20 here\n")
    source = "import torch; torch.nn.Sequential(torch.nn.RMSNorm(64))(torch.ones(2, 64))"
    assert (
        "c++ failed: no C++20 here" in home.served(*python(home, source), env=held_compiler).stderr
    )


def test_the_report_changes_no_exit_status_and_leaves_no_warning(home):
    job = (sys.executable, "-X", "dev", "-c", ONE_NORM)
    assert "ResourceWarning" not in home.served(*job).stderr
    with open("/dev/full", "w") as full:
        home.served(*job, stderr=full, env={"PYTHONUNBUFFERED": None})


def test_enable_starts_a_daemon_unless_a_socket_was_named(home):
    source = f"""
        import sys, ovd.torch
        if sys.argv[1:]:
            ovd.torch.connect(sys.argv[1])
        ovd.torch.enable()
        {ONE_NORM}
        print(ovd.torch.report().served)
    """
    job, env = python(home, source), {"PYTHONPATH": os.environ["PYTHONPATH"]}
    assert home.run(*job, "named.sock", env=env).stdout == "0\n"
    assert home.run(*job, env=env | {"OVD_SOCKET": "named.sock"}).stdout == "0\n"
    assert not home.daemons()
    done = home.run(*job, env=env)
    assert (done.stdout, done.stderr) == ("1\n", "")

    home.stop_daemons()
    home.write_policy("frist_call: wait")
    done = home.run(*job, env=env)
    assert (done.stdout, done.stderr.count("Warning: ovd")) == ("0\n", 1)
    assert "frist_call" in done.stderr
