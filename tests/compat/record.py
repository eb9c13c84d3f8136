"""Writes the recordings in v1. README.md says when, and with which build."""

import contextlib
import shutil

from compat import history, transcript
from compat.history import V1
from harness import wait_until
from harness.daemon import Daemon
from harness.leases import TOKEN
from harness.wire import Client, encode

# The ids that a connection's first two buffers get.
HOST_BUFFER, DEVICE_BUFFER = 3072, 4097

PROBES = {
    "rms_norm": [
        *(f"n={n}" for n in (1, 2, 4, 6, 7, 8, 9, 10, 11, 896, 1024, 1025, 2048)),
        "n=3 dtype=f16",
        "n=3 dtype=f32",
        "n=5 dtype=f32",
        "n=6 m=4",
        "n=6 m=65",
        "m=3 n=12 dtype=f16 weight=f32 rstd=no layout=sliced align=4 out_dtype=f32 "
        "weight_offset=yes round_before_weight=yes bias=f16 residual=yes in_place=residual",
    ],
    "rms_norm_backward": [
        "n=2",
        "m=3 n=12 weight=f32 layout=strided align=2 weight_offset=yes dy_dtype=f32 dresidual=yes "
        "dweight=none dbias=f32",
    ],
    "grouped_gemm": [
        "n=7",
        "form=masked groups=2 m=16 n=32 k=128 dtype=e4m3 scaling=row accumulate=yes "
        "b_layout=column out_layout=strided out_align=4",
    ],
    "prenorm_gemm": ["m=3 n=12 k=64"],
}


def norm(rows=3, buffer=HOST_BUFFER, **fields):
    tensor = {"buffer": buffer, "dtype": "DTYPE_F32", "sizes": [rows, 8]}
    return {
        "op": "rms_norm",
        "tensors": [
            {"name": "x", **tensor},
            {"name": "y", "offset": transcript.Y_OFFSET, "strides": [8, 1], **tensor},
        ],
        "scalars": [{"name": "eps", "value": transcript.EPS}],
        **fields,
    }


def requests(denial_id):
    explain = {"op": "rms_norm", "keys": ["m=3", "n=8", "dtype=f32", "weight=none", "rstd=no"]}
    return [
        {"hello": {"version": 1}},
        {"status": {}},
        {"add_buffer": {"kind": "BUFFER_MEMFD"}, "carries": "buffer"},
        {"add_buffer": {"kind": "BUFFER_DEVICE", "size": 65536, "device": "host0"}},
        {"explain": explain},
        {"run": norm(reference=True)},
        {"run": norm(wait=True, device="0"), "deadline_ns": 2**63},
        {"explain": explain},
        {"enrol": {"token": TOKEN}, "carries": "ledger"},
        {"ask_lease": {"call": norm(wait=True)}},
        {"ask_lease": {"call": norm(), "only": "rms_norm.host"}},
        {"add_denial": {"override": "frozen.host", "keys": ["n=8"], "note": "under review"}},
        {"run": norm()},
        {"explain": explain},
        {"ask_lease": {"call": norm()}},
        {"list_denials": {"prefix": denial_id[:4]}},
        {"remove_denials": {"ids": [denial_id]}},
        {"list_denials": {}},
        {"list_faults": {}},
        {"clear_faults": {"all": True}},
        {"list_clients": {}},
        {"reload_policy": {}},
        {"list_overrides": {}},
        {"run": norm(op="no_such_op")},
        {"run": norm(buffer=99)},
        {"run": norm(rows=1000)},
        {"run": norm(device="host7")},
        {"run": norm(), "deadline_ns": 1},
        {"explain": {"op": "rms_norm", "keys": ["n=many"]}},
        {"add_buffer": {"kind": "BUFFER_VMM", "size": 4096}, "carries": "buffer"},
        {"add_denial": {"override": "frozen.host", "note": "x" * 1025}},
        {"remove_denials": {"ids": ["0123"]}},
        {"release_buffer": {"id": DEVICE_BUFFER}},
        {"release_buffer": {"id": DEVICE_BUFFER}},
    ]


def record_wire(daemon):
    with Client(history.start(daemon).socket) as client:
        denial_id = client.deny("frozen.host", "n=8").id
        client.remove_denials()
    player, lines = transcript.Player(daemon.restart()), []
    for number, body in enumerate(requests(denial_id), 1):
        carries = body.pop("carries", None)
        request = encode(id=number, **body).hex()
        line = {"asks": next(iter(body)), "request": request, "carries": carries}
        lines.append(line | player.play(request, carries))
    # The other overrides change from release to release.
    (listed,) = (line["reply"]["overrides"] for line in lines if line["asks"] == "list_overrides")
    listed["overrides"] = [item for item in listed["overrides"] if item["name"] == "frozen.host"]
    transcript.save("wire.jsonl", lines)


def record_policy(daemon):
    daemon.policy = V1 / "policy.yaml"
    client, lines = history.start(daemon).connect(), []
    for op, probes in PROBES.items():
        for keys in probes:
            lines.append({"op": op, "keys": keys} | transcript.ruling(client.explain(keys, op)))
    transcript.save("policy.jsonl", lines)


def record_state(daemon):
    history.live_through(history.start(daemon))
    client = daemon.connect()
    wait_until(lambda: len(client.denials()) == 7, "the brief denial to end")
    transcript.save("state.jsonl", transcript.listing(client))
    (kept,) = {item.override_hash for item in client.denials() if item.override == "frozen.host"}
    daemon.stop()
    for name in ("denials", "proofs", "faults"):
        (V1 / "state" / name).mkdir(parents=True)
        shutil.copy(daemon.state / name / "data.mdb", V1 / "state" / name)
    shutil.copytree(daemon.state / "sources" / kept, V1 / "state/sources" / kept)


if __name__ == "__main__":
    for step in (record_state, record_policy, record_wire):
        with contextlib.closing(Daemon(**history.SETTINGS)) as subject:
            step(subject)
