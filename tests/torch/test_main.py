"""python -m ovd.torch, against plain Python running the same scripts."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness import PATIENCE_S, both_backends

OVD = ("-m", "ovd.torch")
TRAIN_LLAMA = Path(__file__).with_name("scripts") / "train_llama.py"
CONFIG = """
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, LlamaModel
    config = LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
"""
PATCHED = "ovd: LlamaForCausalLM: patched 3 of 3 RMSNorm modules"


@pytest.fixture
def python(tmp_path, use):
    """Runs Python in tmp_path, where `source` is saved as job/script.py."""

    def run(*words, source="", daemon=None, status=0):
        (tmp_path / "job").mkdir(exist_ok=True)
        (tmp_path / "job/script.py").write_text(textwrap.dedent(source))
        socket = daemon.socket if daemon else tmp_path / "none.sock"
        done = subprocess.run(
            [sys.executable, *words],
            env={**os.environ, "OVD_SOCKET": str(socket)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=10 * PATIENCE_S,
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def without_report(text):
    return re.sub(r"(?m)^ovd: (WARNING: |served |to do: |  ).*\n", "", text)


def said(done):
    """ovd's lines, apart from the report."""
    lines = without_report(done.stderr).splitlines()
    return [line for line in lines if line.startswith("ovd: ")]


def norm_stats(done):
    """From each process that printed them."""
    lines = [line.removeprefix("ovd: stats: ") for line in said(done) if "stats: " in line]
    return [json.loads(line)["rms_norm"] for line in lines]


@both_backends
def test_an_unchanged_llama_script_gives_stocks_results(python, shared_daemon, device):
    stock = json.loads(python(TRAIN_LLAMA, device).stdout)
    done = python(*OVD, "--stats", TRAIN_LLAMA, device, daemon=shared_daemon)
    served = json.loads(done.stdout)

    assert stock["losses"][-1] < stock["losses"][0] / 4
    assert served["losses"] == pytest.approx(stock["losses"], rel=1e-3)
    assert served["generated"] == stock["generated"]
    assert said(done)[:-1] == ["ovd: LlamaForCausalLM: patched 5 of 5 RMSNorm modules"]
    (counts,) = norm_stats(done)
    assert counts["served_by"] == {shared_daemon.shipped: 5 * (20 + 8)}
    assert counts["leased"] == 5 * (20 + 8)
    assert "ovd: served 240 of 240 calls\n" in done.stderr


def test_each_way_of_building_a_model_patches_it(python, shared_daemon):
    source = """
    import torch
    LlamaForCausalLM(config).save_pretrained("saved")
    for model in (
        LlamaModel(config),
        AutoModelForCausalLM.from_config(config),
        AutoModelForCausalLM.from_pretrained("saved", dtype=torch.bfloat16),
    ):
        model(torch.tensor([[1, 2]]))
    """
    done = python(*OVD, "--stats", "job/script.py", source=CONFIG + source, daemon=shared_daemon)
    assert said(done)[:-1] == [PATCHED, PATCHED.replace("ForCausalLM", "Model"), PATCHED, PATCHED]
    assert norm_stats(done)[0]["leased"] == 9


def test_experts_are_switched_or_can_be_chosen(python):
    source = """
        import torch
        from transformers import AutoModelForCausalLM, MixtralConfig
        for choice in ("ovd", None, "eager"):
            config = MixtralConfig(
                vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1
            )
            model = AutoModelForCausalLM.from_config(config, experts_implementation=choice)
            model(torch.tensor([[1, 2]]))
    """
    done = python(*OVD, "--stats", "job/script.py", source=source)
    *models, stats = said(done)
    assert [line.split("; ")[1] for line in models] == [
        f"patched {count} of 1 experts modules" for count in (1, 1, 0)
    ]
    assert json.loads(stats.removeprefix("ovd: stats: "))["grouped_gemm"]["stock"] == 4


def test_experts_are_probed_before_their_weights_are_loaded(python):
    source = """
        import torch
        from transformers import MixtralConfig, MixtralForCausalLM
        from transformers.models.mixtral import modeling_mixtral as mixtral
        from transformers.integrations.moe import use_experts_implementation

        torch.manual_seed(0)
        config = MixtralConfig(
            vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1
        )
        MixtralForCausalLM(config).save_pretrained("saved")
        MixtralForCausalLM.from_pretrained("saved")
        stock = mixtral.MixtralExperts

        @use_experts_implementation
        class Doubled(stock):
            def forward(self, *inputs):
                return 2 * stock.forward.__wrapped__(self, *inputs)

        mixtral.MixtralExperts = Doubled
        model = MixtralForCausalLM.from_pretrained("saved")
        print(model(torch.tensor([[1, 2]])).logits.tolist(), torch.rand(1).item())
    """
    done = python(*OVD, "job/script.py", source=source)
    assert done.stdout == python("job/script.py", source=source).stdout
    *_, plain, doubled = said(done)
    assert plain.endswith("patched 1 of 1 experts modules")
    assert doubled.endswith("its own code gives other results than ovd's")


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ([], ["job/script.py"]),
        (["-P"], ["job/script.py"]),
        ([], ["-m", "job.script"]),
        ([], ["job"]),
    ],
    ids=["script", "safe-path", "module", "folder"],
)
def test_the_script_sees_what_python_would_show_it(python, tmp_path, options, target):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/__main__.py").symlink_to("script.py")
    source = """
        import atexit, pickle, sys
        class Own:
            pass
        print(sys.argv, sys.path, sorted(globals()), "transformers" in sys.modules)
        print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__))
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own())))))
        sys.exit(7)
    """
    words = (*target, "--stats", "-m", "--", "a b", "-h")
    stock = python(*options, *words, source=source, status=7)
    done = python(*options, *OVD, *words, source=source, status=7)
    assert (done.stdout, without_report(done.stderr)) == (stock.stdout, "")
    assert "__main__.Own" in done.stdout


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("def fail():\n    1 / 0\nfail()", 1),
        ("def (", 1),
        ("raise SystemExit('why')", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
    ids=["exception", "syntax", "message", "interrupt"],
)
def test_a_failure_looks_as_it_does_in_python(python, source, status):
    stock = python("job/script.py", source=source, status=status)
    done = python(*OVD, "--stats", "job/script.py", source=source, status=status)
    assert without_report(done.stderr) == f"{stock.stderr}{said(done)[0]}\n"


def test_spawned_processes_use_ovd_too(python, shared_daemon):
    source = """
    import multiprocessing, torch

    class Job:
        def run(self):
            LlamaForCausalLM(config)(torch.tensor([[1, 2]]))

    if __name__ == "__main__":
        child = multiprocessing.get_context("spawn").Process(target=Job().run)
        child.start()
        child.join()
        raise SystemExit(child.exitcode)
    """
    done = python(*OVD, "--stats", "job/script.py", source=CONFIG + source, daemon=shared_daemon)
    assert said(done)[0] == PATCHED
    assert [counts["leased"] for counts in norm_stats(done)] == [3, 0]


def test_each_rank_of_torchrun_is_hooked(python, shared_daemon):
    source = """
        import os, torch
        for _ in range(1 + int(os.environ["RANK"])):
            torch.nn.RMSNorm(64)(torch.ones(2, 64))
    """
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    here = ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    done = python(
        *torchrun, *here, *OVD, "--stats", "job/script.py", source=source, daemon=shared_daemon
    )
    assert sorted(counts["leased"] for counts in norm_stats(done)) == [1, 2]


@pytest.mark.gpu
def test_the_script_can_still_choose_its_gpus(python):
    source = """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import torch
        print(torch.cuda.is_available())
    """
    assert python(*OVD, "job/script.py", source=source).stdout == "False\n"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--stats"], "expected a script"),
        (["-m"], "expected a script"),
        (["--stat", "job/script.py"], "unknown option '--stat'"),
        (["absent.py"], "cannot read the script 'absent.py'"),
    ],
)
def test_wrong_usage(python, words, complaint):
    done = python(*OVD, *words, status=2)
    assert complaint in done.stderr
    assert "usage:" in done.stderr


def test_help(python):
    assert "--stats  print" in python(*OVD, "--help").stdout
