"""Asking for a lease: the route, what comes with it, and how long the answer holds."""

import ctypes
import os
import time

import numpy as np
import pytest

from harness import FAULTY, both_backends, stays_true, wait_until, within
from harness.leases import LEDGER_BYTES, Holder, enrolled, route
from harness.rms_norm import RmsNorm, exact
from harness.wire import WireError, memfd

PENDING = ("declined", "reference", "pending")
UNWANTED = ("declined", "reference", "unwanted")
SLOT_TENSOR, SLOT_LAYOUT, SLOT_SCALAR, SLOT_WORKSPACE, SLOT_INTEGER = range(1, 6)


@both_backends
def test_shipped_override_is_leased_with_its_code_and_plan(daemon):
    holder, call = enrolled(daemon, eps=0.25)
    lease = holder.ask(call, wait=True)
    assert route(lease) == ("leased", daemon.shipped, "")
    assert (lease.generation, lease.recheck_ms, lease.waiting) == (holder.generation, 0, False)
    assert os.pread(holder.client.descriptors[-1], 4, 0) == b"\x7fELF"
    assert lease.launches[0].kernel
    assert lease.scalars[0] == 0.25
    assert lease.launch_timeout_ms == 2000
    assert [operand.output for operand in lease.operands] == [False, False, True, True]

    explanation = holder.client.explain(lease.shape_class)
    proof = explanation.candidates[0].proof
    assert (lease.class_id, lease.variant) == (proof.id, proof.variant)
    assert "m=8" in lease.shape_class.split()
    assert len(lease.shape_class.split()) == len(explanation.shape)
    assert holder.client.counters()["leases"] == 1
    assert holder.client.counters()["executor_starts"] == 0


def test_host_lease_is_enough_to_run_the_call(daemon):
    holder, call = enrolled(daemon)
    call.inputs.reverse()
    lease = holder.ask(call, wait=True)
    code = ctypes.CDLL(f"/proc/self/fd/{holder.client.descriptors[-1]}")
    arrays, layouts = {-1: None}, {-1: np.zeros(17, np.int64)}
    for operand, tensor in zip(lease.operands, call.inputs + call.outputs, strict=True):
        arrays[operand.index] = np.float32(tensor.values())
        layout = layouts[operand.index] = np.zeros(17, np.int64)
        layout[0] = rank = len(tensor.sizes)
        layout[1 : 1 + rank], layout[9 : 9 + rank] = tensor.sizes, tensor.strides
    workspace = np.zeros(lease.workspace_bytes, np.uint8)
    bind = {
        SLOT_TENSOR: lambda value: 0 if value < 0 else arrays[value].ctypes.data,
        SLOT_LAYOUT: lambda value: layouts[value].ctypes.data,
        SLOT_SCALAR: lambda value: np.float32(lease.scalars[value]).view(np.uint32),
        SLOT_WORKSPACE: lambda value: workspace.ctypes.data + value,
        SLOT_INTEGER: lambda value: value,
    }
    for launch in lease.launches:
        args = np.array([bind[slot.kind](slot.value) for slot in launch.slots], np.int64)
        code[launch.kernel](ctypes.c_void_p(args.ctypes.data))
    y, _ = exact(call.x.values(), call.weight.values())
    np.testing.assert_allclose(arrays[lease.operands[2].index], y, rtol=1e-4)


@both_backends
def test_pending_until_proven_with_no_new_generation(daemon):
    holder, call = enrolled(daemon)
    lease = holder.ask(call)
    assert route(lease) == PENDING
    assert (lease.recheck_ms, lease.waiting, lease.class_id) == (100, False, "")
    keys = "m=5 n=64 dtype=f32 rstd=yes"
    wait_until(lambda: holder.client.explain(keys).outcome.served_by == daemon.shipped, "a proof")
    assert holder.ask(call).route == "leased"
    assert holder.generation == lease.generation


@pytest.mark.serial
@pytest.mark.parametrize("how", ["flag", "policy"])
def test_wait_that_runs_out_says_so(start_daemon, how):
    daemon = start_daemon(faulty="unroll", first_call="wait" if how == "policy" else "reference")
    holder, call = enrolled(daemon, (2, 32768))
    with within(2):
        lease = holder.ask(call, timeout=1, wait=how == "flag")
    assert route(lease) == PENDING
    assert lease.waiting


def test_route_follows_the_policy(start_daemon):
    daemon = start_daemon(faulty="fault")
    holder, call = enrolled(daemon)
    for settings, why in [
        ({}, "not a shipped override"),
        ({"run": "leased"}, None),
        ({"audit": "1%"}, "audits"),
        ({"audit": "0%", "run": "isolated"}, "run: isolated"),
        ({"use": [daemon.shipped]}, "run: isolated"),
        ({"run": "auto"}, None),
        ({"audit": "1%"}, "audits"),
    ]:
        daemon.change(**settings)
        descriptors = len(holder.client.descriptors)
        lease = holder.ask(call, wait=True)
        assert route(lease) == ("isolated" if why else "leased", daemon.settings["use"][0], "")
        assert why in lease.outcome.detail if why else not lease.outcome.detail
        assert len(holder.client.descriptors) - descriptors == bool(lease.launches) == (not why)
        assert lease.class_id
        assert len(lease.operands) == 4


def test_reference_is_declined(start_daemon):
    daemon = start_daemon(rules=[{"name": "narrow", "match": {"n": 8}, "use": "reference"}])
    holder, call = enrolled(daemon)
    by_rule = holder.ask(RmsNorm(holder.client, (4, 8)))
    assert by_rule.outcome.rule == "narrow"
    for lease in (by_rule, holder.ask(call, reference=True)):
        assert route(lease) == ("declined", "reference", "policy")
        assert (lease.recheck_ms, lease.generation) == (0, holder.generation)
    assert not daemon.children("ovd-executor")


def test_denial_is_counted_and_rechecked_when_it_expires(daemon):
    holder, call = enrolled(daemon)
    holder.ask(call, wait=True)
    denial = holder.client.deny(daemon.shipped, "n=64", duration_ms=1000)
    lease = holder.ask(call)
    assert route(lease) == ("declined", "reference", "operator")
    assert lease.outcome.denial == denial.id
    assert time.time() + lease.recheck_ms / 1000 == pytest.approx(denial.expires, abs=0.5)
    assert holder.client.denials()[0].hits == 1
    wait_until(lambda: holder.ask(call).route == "leased", "the denial to expire")

    holder.client.deny(daemon.shipped)
    assert holder.ask(call).recheck_ms == 0
    holder.client.remove_denials()
    holder.client.deny(daemon.shipped, duration_ms=1000 * 86400 * 365)
    assert holder.ask(call).recheck_ms == 2**32 - 1


def test_held_lease_stays_allowed_until_a_denial_covers_it(start_daemon):
    daemon = start_daemon(use="auto")
    holder, call = enrolled(daemon)
    lease = holder.ask(call, wait=True)
    daemon.change(use="reference")
    holder.client.deny(daemon.shipped, "n=65")
    checked = holder.check(call, lease)
    assert (checked.allowed, checked.generation) == (True, holder.generation)

    holder.client.deny(daemon.shipped, "n=64")
    assert not holder.check(call, lease).allowed


def test_wrong_checks_of_a_lease(client):
    call = RmsNorm(client, (4, 64))
    with pytest.raises(WireError, match=r"ERROR_INVALID.*must enrol"):
        client.call(check_lease={"call": call.message()})
    Holder(client)
    with pytest.raises(WireError, match=r"ERROR_INVALID.*no call"):
        client.call(check_lease={})
    for override in ("", "missing.host", "grouped_gemm.portable"):
        request = {"call": call.message(), "override": override, "variant": "0" * 5000}
        assert not client.call(check_lease=request).allowed


def test_offsets_give_only_alignment(daemon):
    holder, call = enrolled(daemon)
    classes = []
    for offset in (0, 2**63, 4, 2**63 + 4):
        message = call.message(wait=True)
        for tensor in message["tensors"]:
            tensor |= {"buffer": 12345, "offset": offset}
        classes.append(holder.client.call(ask_lease={"call": message}).shape_class)
    assert classes[0] == classes[1] != classes[2] == classes[3]


@pytest.mark.parametrize("wait", [False, True])
def test_unwanted_override_is_neither_compiled_nor_served(daemon, wait):
    holder, call = enrolled(daemon)
    client, unwanted = holder.client, ["unheard.of", daemon.shipped]
    wait_until(lambda: route(holder.ask(call, unwanted, wait=wait)) == UNWANTED, "its plan")
    stays_true(lambda: client.counters()["compiles"] == 0, "nothing is compiled")
    assert client.counters()["trials"] == 0

    assert holder.ask(call, wait=True).route == "leased"
    lease = holder.ask(call, unwanted)
    assert (route(lease), lease.recheck_ms) == (UNWANTED, 0)


def test_unwanted_override_is_still_proven_for_those_who_want_it(daemon):
    holder, call = enrolled(daemon)
    holder.ask(call, [daemon.shipped])
    assert route(holder.ask(call)) == PENDING

    def proven():
        assert holder.ask(call, [daemon.shipped]).route == "declined"
        return "is proven" in daemon.log()

    wait_until(proven, "the trial")


def test_policy_that_names_an_unwanted_override_wins(start_daemon):
    daemon = start_daemon(use=["rms_norm.host"])
    holder, call = enrolled(daemon)
    assert route(holder.ask(call, [daemon.shipped], wait=True)) == ("leased", daemon.shipped, "")


def test_unwanted_among_other_candidates(make_daemon):
    daemon = make_daemon(allow_slower=True)
    daemon.overrides.append(FAULTY / "fault.host")
    holder, call = enrolled(daemon.start())
    first, second, _ = (candidate.name for candidate in holder.client.explain().candidates)
    assert route(holder.ask(call, [first], wait=True)) == UNWANTED
    assert route(holder.ask(call, [second])) == PENDING
    assert holder.ask(call, [second], wait=True).outcome.served_by == first
    holder.client.deny(first)
    assert route(holder.ask(call, [second], wait=True)) == ("declined", "reference", "operator")
    assert holder.client.counters()["compiles"] == 1


def test_only_one_override_may_serve(make_daemon):
    daemon = make_daemon(allow_slower=True, run="leased")
    daemon.overrides.append(FAULTY / "fault.host")
    holder, call = enrolled(daemon.start())
    first, second, _ = (candidate.name for candidate in holder.client.explain().candidates)
    assert route(holder.ask(call, only=second, wait=True)) == ("leased", second, "")
    assert holder.client.counters()["compiles"] == 1
    assert route(holder.ask(call, only="unheard.of")) == ("declined", "reference", "unsupported")

    # Such requests leave alone the work that another has set going.
    assert route(holder.ask(call)) == ("leased", second, "pending")

    def proven():
        assert route(holder.ask(call, only=second)) == ("leased", second, "")
        return daemon.log().count("is proven") == 2

    wait_until(proven, "the trial")
    assert route(holder.ask(call)) == ("leased", first, "")
    assert holder.ask(call, only=second).outcome.served_by == second


def test_wrong_requests_for_a_lease(client):
    call = RmsNorm(client, (4, 64))
    with pytest.raises(WireError, match=r"ERROR_INVALID.*must enrol"):
        client.call(ask_lease={"call": call.message()})
    holder = Holder(client)
    for request, error in [
        ({}, "ERROR_INVALID.*no call"),
        ({"call": call.message(op="sort")}, "ERROR_NOT_FOUND.*sort"),
        ({"call": call.message(device="host7")}, "ERROR_NOT_FOUND.*host7"),
        ({"call": call.message(tensors=[call.x.message()])}, "ERROR_INVALID.*'y' is missing"),
        ({"call": call.message(tensors=[call.x.message()] * 20)}, "ERROR_INVALID.*twice"),
        ({"call": call.message(), "unwanted": ["a"] * 257}, "ERROR_LIMIT.*256"),
    ]:
        with pytest.raises(WireError, match=error):
            client.call(ask_lease=request)
    assert holder.ask(call, wait=True).route == "leased"


def test_wrong_enrolments(daemon, client):
    for size, options, token, error in [
        (LEDGER_BYTES, {"seals": 0}, 1, "F_SEAL_SHRINK"),
        (LEDGER_BYTES - 1, {}, 1, f"at least {LEDGER_BYTES}"),
        (LEDGER_BYTES, {}, 0, "token"),
    ]:
        with memfd(size, **options) as fd, pytest.raises(WireError, match=f"INVALID.*{error}"):
            client.call(enrol={"token": token}, fds=[fd])
    Holder(client)
    with pytest.raises(WireError, match="only once"):
        Holder(client)
    with pytest.raises(WireError, match=r"ERROR_PROTOCOL.*without a descriptor"):
        daemon.connect().call(enrol={"token": 1})


def test_client_that_goes_while_it_waits_leaves_nothing(start_daemon):
    daemon = start_daemon(faulty="unroll")
    watcher = daemon.connect()
    holder, call = enrolled(daemon, (2, 32768))
    holder.client.send(ask_lease={"call": call.message(wait=True)})
    daemon.child("ovd-compiler")
    holder.client.close()
    wait_until(lambda: watcher.status().clients == 1, "the client to be released")
    links = [os.readlink(path) for path in os.scandir(f"/proc/{daemon.pid}/fd")]
    assert not [link for link in links if "memfd:test" in link]
