"""Which calls wait for their verdicts, and what warm() and deterministic mode then guarantee."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import ovd.torch
from harness import FAULTY, both_backends, wait_until, within
from harness.shim import counts, norm_counts

# The faulty override `unroll` compiles for minutes at this width.
SLOW_N = 32768

TRAINING = """
import hashlib, torch, transformers, ovd.torch

torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
ovd.torch.enable()
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=136, intermediate_size=64, num_hidden_layers=2,
    num_attention_heads=2, attn_implementation="eager")
model = transformers.LlamaForCausalLM(config).to("{device}")
ovd.torch.patch(model)
model.gradient_checkpointing_enable()
optimizer, digest = torch.optim.SGD(model.parameters(), lr=0.1), hashlib.sha256()
for step in range(6):
    ids = torch.randint(64, (2, 5 + 3 * step), device="{device}")
    model(ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
for parameter in model.parameters():
    digest.update(parameter.detach().cpu().numpy().tobytes())
stats = ovd.torch.stats()
assert all(stats[op]["leased"] and not stats[op]["stock"] for op in {ops}), stats
print(digest.hexdigest(), ovd.torch.fingerprint())
"""


@pytest.fixture
def cold(use, start_daemon, shared_options):
    """A new daemon, in which first calls are treated as they are by default."""
    ovd.torch.enable()
    return use(start_daemon(**shared_options | {"first_call": "auto"}))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def norm(device, rows=8, n=64):
    return F.rms_norm(torch.ones(rows, n, device=device), (n,), eps=1e-6)


def checkpointed_norm(device, rows=8, n=64):
    x = torch.ones(rows, n, device=device, requires_grad=True)
    return checkpoint(F.rms_norm, x, (n,), use_reentrant=False)


@both_backends
def test_a_first_call_waits_only_in_a_training_step(cold, device):
    norm(device, n=128)
    assert counts() == {"stock": 1, "pending": 1}
    assert ovd.torch.warm()
    checkpointed_norm(device)
    assert counts() == {"leased": 1}


@pytest.mark.serial
def test_that_wait_is_bounded_and_comes_once_for_a_class(use, start_daemon):
    use(start_daemon(faulty="unroll"))
    ovd.torch.enable()
    started = time.monotonic()
    with within(5):
        checkpointed_norm("cpu", 8, SLOW_N)
    assert time.monotonic() - started > 3
    with within(2):
        checkpointed_norm("cpu", 7, SLOW_N)
        checkpointed_norm("cpu", 8, SLOW_N)
    assert counts() == {"stock": 3, "pending": 3}


@both_backends
def test_after_warm_a_step_is_served_whole(cold, device):
    module = LlamaRMSNorm(64).to(device)
    ovd.torch.patch(module)
    runs = []

    def step():
        runs.append(module(torch.ones(8, 64, device=device, requires_grad=True)).sum().backward())

    step()
    assert ovd.torch.warm(step)
    assert len(runs) == 2
    ovd.torch.stats(reset=True)
    step()
    assert norm_counts() == ({"leased": 1}, {"leased": 1})


@both_backends
def test_warm_does_not_wait_for_a_trial_that_cannot_fit(use, start_daemon, device):
    use(start_daemon(allow_slower=True, rules=[{"match": {"n": 4096}, "trial_memory": "4KiB"}]))
    ovd.torch.enable()
    with within(30):
        assert not ovd.torch.warm(lambda: norm(device, n=4096), timeout=600)
        assert ovd.torch.warm(lambda: norm(device), timeout=600)
        assert ovd.torch.warm(timeout=600)
    assert counts() == {"stock": 1, "pending": 1, "leased": 1}


def test_nor_is_it_true_if_one_override_is_denied_and_the_next_cannot_fit(use, make_daemon):
    daemon = make_daemon(
        allow_slower=True, trial_memory="4KiB", use=["fault.host", "rms_norm.host"]
    )
    daemon.overrides.append(FAULTY / "fault.host")
    use(daemon.start()).ovctl("deny", "add", "fault.host")
    assert not ovd.torch.warm(lambda: ovd.torch.rms_norm(torch.ones(8, 64)))


def test_ctrl_c_ends_a_wait(run_script, start_daemon):
    source = f"""
        import signal, threading, torch, ovd.torch

        ovd.torch.enable()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
        ovd.torch.warm(lambda: ovd.torch.rms_norm(torch.ones(8, {SLOW_N})), timeout=600)
    """
    daemon = start_daemon(faulty="unroll", compile_timeout="10m")
    assert "KeyboardInterrupt" in run_script(source, daemon).stderr
    assert daemon.connect().status().compiling


def test_warm_does_not_wait_for_a_compiler_that_is_missing(use, start_daemon):
    use(start_daemon(env={"OVD_CC": "/nonexistent/cc"}))
    with within(30):
        assert not ovd.torch.warm(lambda: ovd.torch.rms_norm(torch.ones(8, 64)), timeout=600)


@both_backends
def test_deterministic_runs_agree_cold_and_warm(run_script, start_daemon, shared_options, device):
    source = TRAINING.format(device=device, ops=["rms_norm", "rms_norm_backward"])
    daemon = start_daemon(
        **shared_options | {"first_call": "auto", "allow_slower": device == "cpu"}
    )
    runs = [run_script(source, daemon, env={"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}) for _ in "cw"]
    assert [run.returncode for run in runs] == [0, 0], runs[0].stderr + runs[1].stderr
    assert runs[0].stdout == runs[1].stdout


@both_backends
def test_deterministic_mode_keeps_each_choice_until_a_denial(cold, device, deterministic):
    norm(device)
    cold.change(use="reference")
    cold.restart()
    norm(device)
    assert counts() == {"leased": 2}
    cold.ovctl("deny", "add", cold.shipped)
    with pytest.warns(UserWarning, match="deterministic run may not give the same bits"):
        norm(device)
    assert counts()["stock"] == 1


def test_a_shape_that_gets_no_verdict_stays_with_pytorch(use, start_daemon, deterministic):
    daemon = use(start_daemon(allow_slower=True, trial_memory="4KiB"))
    ovd.torch.enable()
    with pytest.warns(UserWarning, match="another run or rank may serve.*trial_memory"):
        norm("cpu")
    daemon.change(trial_memory="1GiB")
    wait_until(
        lambda: norm("cpu", rows=7) is not None and "leased" in counts(), "its class's proof"
    )
    norm("cpu")
    assert counts() == {"stock": 1, "pending": 1}
    assert ovd.torch.warm()
    norm("cpu")
    assert counts() == {"leased": 1}
