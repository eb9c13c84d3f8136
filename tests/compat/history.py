"""The daemons that the fixtures are of, and the calls that filled the state folder."""

from pathlib import Path

from harness import FAULTY, wait_until
from harness.leases import Holder
from harness.rms_norm import RmsNorm

V1 = Path(__file__).parent / "v1"
CENTURY_MS = 36500 * 86_400_000
UNBUILDABLE = "planner_unbuildable.host"
OVERRIDES = [V1 / "override", FAULTY / UNBUILDABLE]
SETTINGS = {
    "use": "frozen.host",
    "run": "leased",
    "first_call": "reference",
    "allow_slower": True,
    "launch_timeout": "30s",
    "rules": [
        {"name": "unbuildable", "match": {"n": 19}, "use": UNBUILDABLE},
        {"name": "shipped", "match": {"dtype": "f16"}, "use": "rms_norm.host"},
    ],
}

BARE = {"weight": None, "rstd": False}
FUSED = {"dtype": "f16", "bias": "f32", "residual": True, "in_place": "yes", "weight_offset": 1}
# Each call's sizes and options, and the reason that it is given.
CALLS = [
    ((3, 8), BARE, ""),
    ((64, 8), BARE, ""),
    ((5, 32), FUSED, ""),
    ((3, 13), BARE, "wrong_result"),
    ((3, 17), BARE, "compile_error"),
    ((3, 19), BARE, "planner_fault"),
]


def start(daemon):
    daemon.overrides += OVERRIDES
    return daemon.start()


def make_calls(client):
    for sizes, options, reason in CALLS:
        assert RmsNorm(client, sizes, **options).run(wait=True).reason == reason


def ask_lease(holder):
    """For the class that has a fault report."""
    return holder.ask(RmsNorm(holder.client, (3, 8), **BARE), wait=True)


def live_through(daemon):
    client = daemon.connect()
    make_calls(client)
    client.deny("rms_norm.host", "n=128 dtype=bf16", note="wrong in a nightly run")
    client.deny("rms_norm.host", "m=7", duration_ms=CENTURY_MS)
    client.deny("rms_norm.host", "m=9", duration_ms=1)
    client.deny("grouped_gemm.hopper", "form=masked k=512 b_layout=column")
    client.deny("prenorm_gemm.cuda", note="naïve in ≥ 2 ways")

    holder = Holder(daemon.connect())
    holder.record(ask_lease(holder), running=1)
    holder.client.close()
    wait_until(client.faults, "the fault report")
