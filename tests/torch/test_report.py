"""ovd.torch.report(), and the line that a wait for a trial shows on a terminal."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import ovd.torch
from harness import PATIENCE_S, ROOT
from ovd.torch._report import reasons
from ovd.torch._report.report import Row


def norm(device="cpu", rows=2):
    return torch.rms_norm(torch.ones(rows, 64, device=device), [64])


def test_each_call_is_in_one_row_with_its_reason(hooked):
    for _ in range(3):
        norm()
    torch.rms_norm(torch.ones(2, 64, dtype=torch.float64), [64])
    report = ovd.torch.report()

    assert report.rows == [
        ("rms_norm", 3, "served", "by rms_norm.host"),
        ("rms_norm", 1, "not served", "ran on PyTorch: ovd has no kernel for such a call"),
    ]
    assert str(report) == repr(report)
    assert str(report).splitlines()[0] == "ovd: served 3 of 4 calls"
    assert not report.warnings + report.denials + report.advice
    assert report._repr_html_().count("<tr>") == 3


def test_a_denial_names_the_kernel_the_evidence_and_what_to_do(use, start_daemon):
    use(start_daemon(faulty="wrong_row", first_call="wait"))
    ovd.torch.enable()
    norm(rows=32768)
    warning, row, denial, advice = str(ovd.torch.report()).splitlines()
    assert warning == "ovd: WARNING: NOTHING WAS SERVED"
    assert row.endswith("not served  ran on PyTorch: the kernel is denied")
    assert re.match(r"ovd: denied: wrong_row.host: it gave wrong results .*should be", denial)
    assert advice.startswith("ovd: to do: `ovctl deny list`")


def test_with_no_daemon_it_names_the_socket(use):
    ovd.torch.enable()
    with pytest.warns(UserWarning, match="no new shape"):
        norm()
    report = ovd.torch.report()
    assert "none.sock" in report.rows[0].detail
    assert "ovd-run" in report.advice[0]


def test_calls_that_bypass_ovd_count(serving):
    config = transformers.MixtralConfig(
        vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1
    )
    model = transformers.AutoModel.from_config(config)
    ovd.torch.patch(model)
    ovd.torch.stats(reset=True)
    with FlopCounterMode(display=False):
        model(torch.tensor([[1, 2]]))
    norms, experts = ovd.torch.report().rows
    assert (norms[:3], experts[:3]) == (("rms_norm", 3, "bypassed"), ("experts", 1, "bypassed"))
    assert norms.detail.startswith("in MixtralRMSNorm: ")
    assert experts.detail.startswith("in MixtralExperts: ")
    ovd.torch.stats(reset=True)
    assert not ovd.torch.report().rows


def test_it_stays_short_and_names_stay_text():
    hostile = "<script>\x1b[2J\n"
    report = ovd.torch.Report(
        rows=[Row(f"{hostile}{i}", i, "served", hostile) for i in range(100)],
        denials=[hostile] * 100,
    )
    lines = str(report).splitlines()
    assert len(lines) < 20
    assert all(line.startswith("ovd: ") and line.isprintable() for line in lines)
    assert "<script>" not in report._repr_html_()
    assert report._repr_html_().count("<tr>") == 101


@pytest.mark.parametrize("page", ["failures.md", "library.md"])
def test_every_documented_reason_has_plain_words(page):
    text = (ROOT / "docs/reference" / page).read_text()
    table = text[text.index("| reason |") :].split("\n\n")[0]
    documented = {
        name for row in table.splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])
    }
    assert len(documented) > 5
    assert documented <= reasons.DECLINES.keys() | reasons.DENIALS.keys()


@pytest.mark.gpu
def test_a_gpu_job_with_a_host_daemon_is_told_so(use, open_daemon):
    with contextlib.ExitStack() as stack:
        use(open_daemon(stack, "host", {}).start())
        ovd.torch.enable()
        with pytest.warns(UserWarning, match="SERVES NOTHING ON THE GPU"):
            norm("cuda")
        nothing, host = ovd.torch.report().warnings
    assert nothing == "NOTHING WAS SERVED"
    assert host.endswith("ONLY THE HOST BACK END: it was started with --backend host")


SLOW_GUARD = """
def slow(x):
    time.sleep(0.05)
    return x + x
ovd.torch.guard(slow, lambda x: 2 * x, name="slow")(x)
"""


@pytest.mark.parametrize(
    ("first_call", "source", "awaited"),
    [
        ("wait", "torch.rms_norm(x, [64])", "rms_norm"),
        ("reference", "torch.rms_norm(x, [64]); ovd.torch.warm()", "each new shape"),
        ("wait", SLOW_GUARD, "slow"),
    ],
    ids=["call", "warm", "guard"],
)
def test_a_wait_shows_on_a_terminal_and_is_erased(
    start_daemon, tmp_path, first_call, source, awaited
):
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-shared*) sleep 2;; esac\nexec cc "$@"\n')
    compiler.chmod(0o755)
    daemon = start_daemon(first_call=first_call, env={"OVD_CC": str(compiler)})
    code = f"import time, torch, ovd.torch; ovd.torch.enable(); x = torch.ones(2, 64)\n{source}"
    near, far = pty.openpty()
    env = {**os.environ, "OVD_SOCKET": str(daemon.socket), "TERM": "xterm"}
    subprocess.run(
        [sys.executable, "-c", code], env=env, stderr=far, timeout=6 * PATIENCE_S, check=True
    )
    os.set_blocking(near, False)
    shown = os.read(near, 1 << 16).decode()
    os.close(near)
    os.close(far)
    assert re.search(
        rf"\rovd: waiting for the trial of {awaited} \(\d+ s\)\x1b\[K\r\x1b\[K$", shown
    )
