"""Checked calls from 64 clients while the daemon is maltreated: see docs/internals/chaos.md."""

import contextlib
import os
import random
import shutil
import time
import warnings

import pytest

from chaos import disruptions, workload
from chaos.chaos_run import Stage
from chaos.client_pool import Crowd
from harness import both_backends, wait_until
from harness.rms_norm import RmsNorm

LONG = os.environ.get("OVD_CHAOS") == "long"
STORM_CALLS = 100_000 if LONG else 2000
STEADY_ACTS = [20_000] * 5 if LONG else [2000]
# Room for fragmentation, but at most 20 bytes a call, which is less than the smallest allocation.
GROWTH_LIMIT_KIB = 1536


@pytest.fixture
def stage(make_daemon):
    seed = int(os.environ.get("OVD_CHAOS_SEED") or random.getrandbits(31))
    print(f"OVD_CHAOS_SEED={seed}")
    with contextlib.closing(Stage(make_daemon(), seed)) as made:
        made.start()
        yield made


def assert_descriptors_kept(daemon, most):
    """The last of them close a moment after their owners have gone."""
    wait_until(lambda: daemon.descriptor_count() <= most, f"at most {most} descriptors")


@both_backends
def test_chaos(stage):
    if not stage.volume.path:
        warnings.warn("no tmpfs can be mounted here, so the disk never fills", stacklevel=1)
    descriptors, memory = [], []
    for calls, stormy in [(STORM_CALLS, True), *((calls, False) for calls in STEADY_ACTS)]:
        stage.act(calls, stormy)
        stage.recover()
        stage.rest()
        if not stormy:
            assert_descriptors_kept(stage.daemon, descriptors[0])
        descriptors.append(stage.daemon.descriptor_count())
        if LONG:
            memory.append(stage.private_kib())
    disruptions.kill_supervisor(stage)

    tally, ledger = stage.tally, stage.ledger
    print(f"calls: {dict(tally)}\ndisruptions: {dict(sorted(stage.done.items()))}")
    print(f"denials: {len(ledger.true)} true, {len(ledger.passing)} false but passing, ", end="")
    print(f"{len(ledger.verified)} acknowledged and found after a restart, ", end="")
    print(f"{ledger.warnings} held in memory only")
    print(f"calls that a ban turned away: {dict(ledger.turned_away)}")
    print(f"signals to children: {stage.signals}\ndescriptors at rest: {descriptors}")
    if LONG:
        print(f"private KiB at rest: {memory}\nseconds: {time.monotonic() - stage.began:.0f}")
        # The first steady act fills the caches.
        assert memory[-1] - memory[1] < GROWTH_LIMIT_KIB
        assert {reason for _, reason in ledger.true} == {kind.earns for kind in stage.kinds} - {
            None
        }

    assert set(stage.done) == set(disruptions.deck(stormy=True, disk=stage.volume.path))
    assert tally["checked"] >= STORM_CALLS + sum(STEADY_ACTS)
    assert tally["checked"] > (tally["calls"] - tally["no_daemon"]) / 2
    assert all(
        tally[name] for name in ("overridden", "leased", "in_place", "no_daemon", "unsettled")
    )
    assert ledger.true
    assert ledger.verified
    assert set(ledger.turned_away) == {"ovd_run", "ovd_dispatch"}


def test_crowd_sees_a_wrong_answer(start_daemon):
    daemon = start_daemon(faulty="live_wrong")
    with Crowd(daemon, [workload.Kind(64, magic=True)], seed=1) as crowd:
        wait_until(lambda: crowd.read() or crowd.failures, "a wrong answer")
    assert all(f"y is wrong ({daemon.faulty})" in failure for failure in crowd.failures)


def test_ledger_sees_a_lost_denial(stage):
    assert disruptions.add_denial(stage)
    stage.daemon.kill()
    shutil.rmtree(stage.state / "denials")
    with pytest.raises(AssertionError, match="acknowledged denials are lost"):
        stage.start()


def test_ledger_sees_a_ban_that_does_not_bind(stage):
    ban = stage.ban(workload.BUSY).denials[0]
    stage.client.call(remove_denials={"ids": [ban.id]})
    with (
        pytest.raises(AssertionError, match=f"denial {ban.id} did not bind"),
        Crowd(stage.daemon, workload.SHIPPED, seed=1) as stage.crowd,
    ):
        stage.await_lease(workload.BUSY)


def test_clock_is_stepped(stage):
    stage.clock.step(-7200)
    assert stage.ban_any().denials[0].created == pytest.approx(time.time() - 7200, abs=600)


def test_ledger_sees_a_false_denial(stage):
    sound = stage.daemon.folder / "workspace.host"
    (sound / "kernel.c").write_text("#error planted\n")
    assert not stage.client.call(reload_policy={}).error
    assert RmsNorm(stage.client, (2, 80)).run(wait=True).reason == "compile_error"
    with pytest.raises(AssertionError, match="a false denial is permanent"):
        stage.audit()
