"""Outputs that are written over their inputs: what is allowed, and what a failure leaves."""

import json
import os
import resource
import shutil
import signal
import socket
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import FAULTY, MAGIC, both_backends, wait_until
from harness.leases import Holder, route
from harness.rms_norm import RmsNorm, exact
from harness.tensor import TOLERANCE, assert_close
from harness.wire import WireError, verdict

pytestmark = pytest.mark.warm_cache

FAILURES = {
    "launch_fault": "fault(y);",
    "launch_timeout": "for (long long end = now_ns() + SPIN_NS; now_ns() < end;) {}",
    "wrong_result": "scale = -1;",
}


def failing_starter(ovctl, backend, failure):
    """The override `mine`, which writes its rows and then fails if the bias begins with MAGIC."""
    ovctl("override", "new", "mine", "rms_norm", "--backend", backend)
    folder = ovctl.cwd / "mine"
    shutil.copy(FAULTY / "shared/trouble/trouble.h", folder)
    (kernel,) = folder.glob("kernel.c*")
    device, last = ("__device__", "true") if backend == "cuda" else ("", "row == rows - 1")
    before, found, after = kernel.read_text().partition("if (rstd")
    assert found
    kernel.write_text(
        f'#define FUNCTION static {device} inline\n#include "trouble.h"\n{before}'
        f"if ({last} && *(const float *)bias == {MAGIC}) {{ {failure} }}\n{found}{after}"
    )
    return folder


@both_backends
@pytest.mark.parametrize(
    ("reason", "memory", "in_place"),
    [
        ("launch_fault", "device", "yes"),
        ("launch_fault", "memfd", "residual"),
        ("launch_timeout", "device", "yes"),
        ("wrong_result", "device", "yes"),
        ("wrong_result", "memfd", "x"),
    ],
)
def test_the_reference_starts_from_the_original_inputs(
    make_daemon, ovctl, backend, reason, memory, in_place
):
    audit = "100%" if reason == "wrong_result" else "0%"
    timeout = "1s" if reason == "launch_timeout" else "10s"
    daemon = make_daemon(use=["mine"], allow_slower=True, audit=audit, launch_timeout=timeout)
    daemon.overrides.append(failing_starter(ovctl, backend, FAILURES[reason]))
    client = daemon.start().connect()
    options = {"bias": "f32", "residual": True, "views": {"x": {"strides": (96, 1)}}}
    call = RmsNorm(client, (8, 64), "bf16", memory=memory, in_place=in_place, **options)
    assert verdict(call.run(wait=True)) == ("mine", "")
    assert client.counters()["audits"] == (reason == "wrong_result")

    call.bias.store([MAGIC, *call.bias.values()[1:]])
    assert verdict(call.run()) == ("reference", reason)
    call.bias.store(np.ones(64))
    assert verdict(call.run()) == ("reference", reason)
    apart = RmsNorm(client, (8, 64), "bf16", **options)
    # It is another class of the same variant.
    expected = ("reference", reason) if reason == "wrong_result" else ("mine", "")
    assert verdict(apart.run(wait=True)) == expected


class HangingCall:
    """A call in place, whose kernel has written over both inputs and now hangs."""

    def __init__(self, make_daemon, ovctl, backend, launch_timeout, memory="device", timeout=None):
        settings = {"allow_slower": True, "audit": "0%", "launch_timeout": launch_timeout}
        self.daemon = make_daemon(use=["mine"], **settings)
        self.daemon.overrides.append(failing_starter(ovctl, backend, FAILURES["launch_timeout"]))
        self.client = self.daemon.start().connect(watch=True)
        options = {"bias": "f32", "residual": True, "views": {"x": {"strides": (96, 1)}}}
        self.call = RmsNorm(self.client, (8, 64), memory=memory, in_place="yes", **options)
        assert verdict(self.call.run(wait=True)) == ("mine", "")
        self.call.bias.store([MAGIC, *self.call.bias.values()[1:]])
        self.id = self.call.send(timeout=timeout)
        if memory == "device":
            wait_until(lambda: not self.inputs_are_intact(), "the kernel to write")

    def inputs_are_intact(self):
        return all(tensor.untouched() for tensor in self.call.inputs)


@both_backends
@pytest.mark.parametrize("memory", ["device", "memfd"])
def test_inputs_are_put_back_when_the_deadline_forbids_a_retry(make_daemon, ovctl, backend, memory):
    hung = HangingCall(make_daemon, ovctl, backend, "1s", memory, timeout=0.9)
    with pytest.raises(WireError, match=r"ERROR_TIMEOUT.*apart from those that it updates$"):
        hung.client.result(hung.id)
    assert hung.inputs_are_intact()
    assert hung.call.rstd.gaps_untouched()
    assert verdict(hung.call.run()) == ("reference", "launch_timeout")


@both_backends
def test_inputs_are_put_back_for_a_client_that_has_hung_up(make_daemon, ovctl, backend):
    hung = HangingCall(make_daemon, ovctl, backend, "1s")
    hung.client.socket.shutdown(socket.SHUT_WR)
    hung.client.until_settled()
    assert hung.inputs_are_intact()


@both_backends
def test_inputs_are_put_back_at_shutdown(make_daemon, ovctl, backend):
    hung = HangingCall(make_daemon, ovctl, backend, "1m")
    hung.daemon.stop()
    assert hung.inputs_are_intact()
    assert not hung.daemon.start().connect().denials()


def test_inputs_are_put_back_when_no_executor_can_start(make_daemon, ovctl):
    hung = HangingCall(make_daemon, ovctl, "host", "1m")
    pid, executor = hung.daemon.pid, hung.daemon.child("ovd-executor")
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    os.kill(executor.pid, signal.SIGKILL)
    with pytest.raises(WireError, match="is unusable"):
        hung.client.result(hung.id)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert hung.inputs_are_intact()


def test_a_kernel_that_reads_what_it_wrote_is_denied_only_in_place(make_daemon, ovctl):
    ovctl("override", "new", "mine", "rms_norm", "--backend", "host")
    kernel = ovctl.cwd / "mine/kernel.c"
    clear = "ovd_store(OUT_DTYPE, y, row * y_stride, 0); double sum = 0;"
    kernel.write_text(kernel.read_text().replace("double sum = 0;", clear))
    daemon = make_daemon(use=["mine"], allow_slower=True, first_call="wait")
    daemon.overrides.append(kernel.parent)
    client = daemon.start().connect()
    assert verdict(RmsNorm(client, (8, 64)).run()) == ("mine", "")
    outcome = RmsNorm(client, (8, 64), in_place="yes").run()
    assert verdict(outcome) == ("reference", "wrong_result")
    assert verdict(RmsNorm(client, (8, 64)).run()) == ("mine", "")

    daemon.ovctl("deny", "repro", outcome.denial, "bug")
    tensors = json.loads((daemon.folder / "bug/call.json").read_text())["tensors"]
    assert {t["name"]: t["same_as"] for t in tensors if "same_as" in t} == {"y": "x"}
    done = subprocess.run([daemon.folder / "bug/repro.sh"], env=daemon.env, capture_output=True)
    assert (done.returncode, b"wrong_result" in done.stdout) == (1, True)


@both_backends
def test_each_pairing_has_a_trial_and_a_rule_of_its_own(start_daemon):
    words = ["no", "yes", "x", "residual"]
    rules = [{"name": word, "match": {"in_place": word}} for word in words]
    daemon = start_daemon(rules=rules, first_call="wait")
    client = daemon.connect()
    for word in words:
        outcome = RmsNorm(client, (8, 256), "bf16", residual=True, in_place=word).run()
        assert (outcome.served_by, outcome.rule) == (daemon.shipped, word)
    assert client.counters()["trials"] == len(words)


def test_a_lease_says_which_input_an_output_replaces(shared_daemon):
    holder = Holder(shared_daemon.connect())
    message = RmsNorm(holder.client, (5, 64), weight=None, rstd=False).message(wait=True)

    def ask(same_as):
        message["tensors"][1]["same_as"] = same_as
        lease = holder.client.call(ask_lease={"call": message})
        assert route(lease) == ("leased", "rms_norm.host", "")
        return lease

    apart, in_place = ask(""), ask("x")
    assert [(o.updated, o.in_place) for o in apart.operands] == [(False, 0), (False, 0)]
    assert [(o.updated, o.in_place) for o in in_place.operands] == [(False, 0), (True, 1)]
    assert apart.class_id != in_place.class_id
    with pytest.raises(WireError, match=r"INVALID.*'y' is the same as 'bias', which the call"):
        ask("bias")


@pytest.mark.parametrize(
    ("name", "onto", "change", "words"),
    [
        ("y", "x", {"offset": 4}, "'y' overlaps 'x'.*same address, dtype and layout"),
        ("y", "x", {"strides": (1, 4)}, "'y' overlaps 'x'.*same address, dtype and layout"),
        ("y", "residual", {}, "'y' overlaps 'residual' in their buffer$"),
        ("residual_out", "x", {}, "'residual_out' overlaps 'x' in their buffer$"),
        ("residual_out", "y", {}, "'y' overlaps 'residual_out' in their buffer$"),
        ("rstd", "bias", {}, "'rstd' overlaps 'bias' in their buffer$"),
    ],
)
def test_any_other_overlap_is_refused(shared_daemon, name, onto, change, words):
    call = RmsNorm(shared_daemon.connect(), (4, 64), bias="same", residual=True)
    message = call.message()
    tensors = {tensor["name"]: tensor for tensor in message["tensors"]}
    tensors[name].update(change, buffer=tensors[onto]["buffer"])
    with pytest.raises(WireError, match=f"INVALID.*{words}"):
        call.client.call(run=message)
    assert all(tensor.untouched() for tensor in call.inputs)


def test_an_input_that_is_passed_twice_cannot_be_written_over(shared_daemon):
    call = RmsNorm(shared_daemon.connect(), (4, 64), residual=True, in_place="x")
    call.inputs[-1] = call.x.alias("residual")
    with pytest.raises(WireError, match=r"INVALID.*'y' overlaps 'residual'"):
        call.run()


@both_backends
def test_a_file_is_run_in_place_and_left_as_it_was(shared_daemon, tmp_path):
    x, residual = np.float32([[1, -2, 3, 0.5]]), np.float32([[4, 0.5, -1, 2]])
    save_file({"x": x, "residual": residual}, tmp_path / "in")
    files = ("--in", tmp_path / "in", "--out", tmp_path / "out")
    answer = shared_daemon.ovctl.json("run", "rms_norm", *files, "in_place=yes", "--check")
    assert (answer["shape"]["residual"], answer["shape"]["in_place"]) == ("yes", "yes")
    out = load_file(tmp_path / "out")
    assert np.array_equal(out["residual_out"], x + residual)
    assert_close(out["y"], exact(np.float64(x + residual))[0], TOLERANCE["f32"], "y")
    assert np.array_equal(load_file(tmp_path / "in")["x"], x)
