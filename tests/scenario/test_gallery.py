"""Each override that a trial can catch is denied for its own fault, and never serves a call."""

import re

import pytest

from harness import FAULTY, both_backends, wait_until
from harness.grouped_gemm import GroupedGemm
from harness.rms_norm import RmsNorm
from harness.wire import verdict

pytestmark = [both_backends, pytest.mark.warm_cache]


def norm(m, n, **views):
    return lambda client: RmsNorm(client, (m, n), views=views)


def gemm(**options):
    return lambda client: GroupedGemm(client, accumulate=True, m=20, n=19, k=100, **options)


# A call, the reason, and what the detail must say.
SPECIMENS = {
    "wrong_row": (norm(32768, 100), "wrong_result", r"m=32768: element 21845\d\d of y"),
    "unwritten_tail": (norm(64, 67), "wrong_result", r"m=64: .*element 64 of y"),
    "overrun": (
        norm(64, 64),
        "stray_write",
        "m=64: it wrote past the end of y, first at byte 16384 ",
    ),
    "workspace_overrun": (norm(64, 64), "stray_write", "m=64: .*past the end of its workspace"),
    "overwritten_input": (norm(64, 64), "stray_write", "m=64: it wrote to its input x"),
    "stale_workspace": (norm(64, 64), "nondeterministic", "m=64: .*on another run"),
    "any_order": (norm(1024, 1024), "nondeterministic", r"m=\d+: .*other bits"),
    "always_spin": (norm(64, 64), "launch_timeout", r"m=64: .*still running"),
    "always_fault": (norm(64, 64), "launch_fault", r"m=64: ."),
    # These are right for the call itself, and wrong for another of its class.
    "unwritten_rows": (norm(100, 64), "wrong_result", rf"m=65: .*element {64 * 64} of y"),
    "short_count": (norm(20000, 8), "wrong_result", r"m=32768: .*element 0 of y"),
    "late_start": (norm(64, 64), "wrong_result", r"m=64: .*of y"),
    "hidden_nan": (norm(64, 64), "wrong_result", r"m=\d+: .*nan"),
    "gemm_empty": (gemm(form="k", groups=range(10, 90, 10)), "wrong_result", r"k=\d+: .* of out"),
}


@pytest.fixture
def shared_options(backend):
    args = [word for path in FAULTY.glob(f"*.{backend}") for word in ("--overrides", path)]
    return {"args": args, "allow_slower": True, "launch_timeout": "1s"}


@pytest.fixture
def use(shared_daemon):
    """Makes an override the only candidate, and gives a client."""

    def use(name):
        shared_daemon.change(use=[f"{name}.{shared_daemon.backend}"])
        return shared_daemon.connect()

    return use


@pytest.fixture
def assert_caught(shared_daemon):
    def assert_caught(call, reason, detail):
        def decided():
            outcome = call.run()
            assert outcome.served_by == "reference"
            return outcome.reason != "pending" and outcome

        outcome = wait_until(decided, "the trial")
        assert outcome.reason == reason, outcome.detail
        (denial,) = [d for d in call.client.denials() if d.id == outcome.denial]
        assert (denial.reason, denial.scope, denial.live) == (reason, "class", False)
        assert re.match(f"on trial at {detail}", denial.detail), denial.detail
        assert {t.name: tuple(t.sizes) for t in denial.call.tensors} == {
            t["name"]: t["sizes"] for t in call.message()["tensors"]
        }
        assert (shared_daemon.state / "sources" / denial.override_hash / "override.yaml").exists()
        assert not call.client.status().devices[0].problem

    return assert_caught


@pytest.mark.parametrize("name", SPECIMENS)
def test_specimen(use, assert_caught, name):
    make_call, reason, detail = SPECIMENS[name]
    assert_caught(make_call(use(name)), reason, detail)


@pytest.mark.parametrize(
    ("name", "views", "reason", "detail"),
    [
        ("skipped_head", {"x": {"offset": 1}}, "wrong_result", r"m=64: element \d\d? of y"),
        ("gap_write", {"y": {"strides": (80, 1)}}, "stray_write", ".*between the elements of y"),
    ],
    ids=["alignment", "strides"],
)
def test_a_trial_has_the_calls_layout(use, assert_caught, backend, name, views, reason, detail):
    client = use(name)
    plain = RmsNorm(client, (64, 64), memory="device")
    assert verdict(plain.run(wait=True)) == (f"{name}.{backend}", "")
    assert_caught(RmsNorm(client, (64, 64), memory="device", views=views), reason, detail)
    assert verdict(plain.run()) == (f"{name}.{backend}", "")
