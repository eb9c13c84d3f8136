"""Trials, audits and leases of grouped_gemm in e4m3, with a host override to plant mistakes in."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from harness import both_backends
from harness.grouped_gemm import GroupedGemm
from harness.leases import Holder
from harness.wire import WireError, verdict

pytestmark = pytest.mark.warm_cache

NAME = "fp8.host"
SHAPE = {"form": "k", "dtype": "e4m3", "groups": 3, "m": 9, "n": 10, "k": 700}
KEYS = [f"{key}={value}" for key, value in SHAPE.items()]
SCALE_A, SCALE_B = "load(args, SCALE_A, row, block)", "load(args, SCALE_B, block, column)"
MISTAKES = {
    "no-scale": (SCALE_B, "1"),
    "first-row": (SCALE_A, "load(args, SCALE_A, 0, block)"),
    "first-block": (SCALE_A, "load(args, SCALE_A, row, first)"),
    "block-within-group": (SCALE_B, "load(args, SCALE_B, block - first, column)"),
    "columns-share": (SCALE_B, "load(args, SCALE_B, block, column / BLOCK)"),
    "offs-round-up": ("stride[0]] / BLOCK;", "stride[0]] / BLOCK + 1;"),
    # The call has five blocks, and the top edge of its class has eight.
    "few-blocks": (SCALE_A, "load(args, SCALE_A, row, block % 5)"),
}


@pytest.fixture
def start(start_daemon, tmp_path):
    """Starts a daemon with the override, after replacing a piece of its kernel."""

    def start(old="", new="", **options):
        folder = shutil.copytree(Path(__file__).parent / "overrides" / NAME, tmp_path / NAME)
        source = (folder / "kernel.c").read_text()
        assert old in source
        (folder / "kernel.c").write_text(source.replace(old, new))
        args = ["--overrides", folder]
        return start_daemon(args=args, first_call="wait", allow_slower=True, **options)

    return start


def test_a_right_kernel_passes_at_both_edges_of_its_class(start):
    daemon = start(audit="100%")
    client = daemon.connect()
    for options in ({}, {"k": 200, "scale_layouts": ("column", "strided")}, {"k": 100}):
        assert verdict(GroupedGemm(client, **SHAPE | options).run()) == (NAME, "")
    assert client.counters()["audits"] == 3
    for k, edges in ((700, [513, 1024]), (200, [129, 256]), (100, [65, 128])):
        keys = [key for key in KEYS if not key.startswith("k=")]
        candidates = daemon.ovctl.json("explain", "grouped_gemm", *keys, f"k={k}")["candidates"]
        (candidate,) = [candidate for candidate in candidates if candidate["name"] == NAME]
        assert candidate["proof"]["tokens"] == [k, *edges]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_scale_is_caught_on_trial(start, mistake):
    call = GroupedGemm(start(*MISTAKES[mistake]).connect(), **SHAPE)
    assert verdict(call.run()) == ("reference", "wrong_result")


def test_a_denial_is_reproduced_with_its_scales(start):
    daemon = start(*MISTAKES["first-block"])
    denial = GroupedGemm(daemon.connect(), **SHAPE, scale_layouts=("column", "row")).run().denial
    daemon.ovctl("deny", "repro", denial, "bug")
    check = ("override", "check", "bug/override", "--call", "bug/call.json")
    (shape,) = daemon.ovctl.json(*check, status=1)["shapes"]
    assert shape["result"] == "wrong_result"


def test_an_audit_catches_what_only_a_clients_scales_show(start):
    client = start(SCALE_A, f"__builtin_fabsf({SCALE_A})", audit="100%").connect()
    call = GroupedGemm(client, **SHAPE | {"groups": [128, 400, 700]})
    assert verdict(call.run()) == (NAME, "")
    call.scale_a.store(np.negative(call.scale_a.values()))
    assert verdict(call.run()) == ("reference", "wrong_result")


def test_a_lease_covers_the_scales_and_checks_them(start):
    holder = Holder(start().connect())
    call = GroupedGemm(holder.client, **SHAPE)
    lease = holder.ask(call, wait=True)
    assert lease.outcome.served_by == NAME
    assert {"dtype=e4m3", "scaling=block"} <= set(lease.shape_class.split())
    assert [operand.index for operand in lease.operands] == [0, 1, 2, 5, 6, 4]
    call.inputs.remove(call.scale_b)
    with pytest.raises(WireError, match="'scale_b' is missing"):
        holder.ask(call)


def test_an_override_that_knows_nothing_of_scales_is_passed_over(start_daemon):
    client = start_daemon(faulty="gemm_fault", first_call="wait").connect()
    outcome = GroupedGemm(client, form="masked", dtype="e4m3").run()
    assert verdict(outcome) == ("reference", "unsupported")
    assert "passes 'scale_a' to no kernel" in outcome.detail
    assert not client.denials()


@both_backends
def test_a_starter_declines_e4m3(ovctl, backend):
    ovctl("override", "new", "mine", "grouped_gemm", "--backend", backend)
    (shape,) = ovctl.json("override", "check", "mine", "dtype=e4m3", status=1)["shapes"]
    assert shape["result"] == "unsupported"
    assert "e4m3" in shape["detail"]
