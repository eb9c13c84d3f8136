"""Checked calls from 64 clients while the daemon is maltreated: see docs/internals/chaos.md."""

import contextlib
import os
import random
import shutil
import time
import warnings

import pytest

from chaos import disruptions, workload
from chaos.chaos_run import ChaosRun
from chaos.client_pool import ClientPool
from harness import both_backends, wait_until
from harness.rms_norm import RmsNorm

LONG = os.environ.get("OVD_CHAOS") == "long"
RESTART_PHASE_CALLS = 100_000 if LONG else 2000
STEADY_PHASES = [20_000] * 5 if LONG else [2000]
# Room for fragmentation, but at most 20 bytes a call, which is less than the smallest allocation.
GROWTH_LIMIT_KIB = 1536


@pytest.fixture
def run(make_daemon):
    seed = int(os.environ.get("OVD_CHAOS_SEED") or random.getrandbits(31))
    print(f"OVD_CHAOS_SEED={seed}")
    with contextlib.closing(ChaosRun(make_daemon(), seed)) as made:
        made.start()
        yield made


def assert_descriptors_kept(daemon, most):
    """The last of them close a moment after their owners have gone."""
    wait_until(lambda: daemon.descriptor_count() <= most, f"at most {most} descriptors")


@pytest.mark.serial
@both_backends
def test_chaos(run):
    if not run.volume.path:
        warnings.warn("no tmpfs can be mounted here, so the disk never fills", stacklevel=1)
    descriptors, memory = [], []
    phases = [(RESTART_PHASE_CALLS, True), *((calls, False) for calls in STEADY_PHASES)]
    for calls, with_restarts in phases:
        run.run_phase(calls, with_restarts)
        run.recover()
        run.await_idle()
        if not with_restarts:
            assert_descriptors_kept(run.daemon, descriptors[0])
        descriptors.append(run.daemon.descriptor_count())
        if LONG:
            memory.append(run.private_kib())
    disruptions.kill_supervisor(run)

    tally, checker = run.tally, run.checker
    print(f"calls: {dict(tally)}\ndisruptions: {dict(sorted(run.done.items()))}")
    print(f"denials: {len(checker.true)} true, {len(checker.temporary)} temporary false, ", end="")
    print(f"{len(checker.verified)} acknowledged and found after a restart, ", end="")
    print(f"{checker.warnings} held in memory only")
    print(f"calls that a ban turned away: {dict(checker.turned_away)}")
    print(f"signals to children: {run.signals}\ndescriptors at rest: {descriptors}")
    if LONG:
        print(f"private KiB at rest: {memory}\nseconds: {time.monotonic() - run.began:.0f}")
        # The first steady phase fills the caches.
        assert memory[-1] - memory[1] < GROWTH_LIMIT_KIB
        assert {reason for _, reason in checker.true} == {kind.denied_for for kind in run.kinds} - {
            None
        }

    assert set(run.done) == set(disruptions.by_name(with_restarts=True, disk=run.volume.path))
    assert tally["checked"] >= RESTART_PHASE_CALLS + sum(STEADY_PHASES)
    assert tally["checked"] > (tally["calls"] - tally["no_daemon"]) / 2
    assert all(
        tally[name] for name in ("overridden", "leased", "in_place", "no_daemon", "unsettled")
    )
    assert checker.true
    assert checker.verified
    assert set(checker.turned_away) == {"ovd_run", "ovd_dispatch"}


def test_pool_sees_a_wrong_answer(start_daemon):
    daemon = start_daemon(faulty="live_wrong")
    with ClientPool(daemon, [workload.Kind(64, magic=True)], seed=1) as pool:
        wait_until(lambda: pool.read() or pool.failures, "a wrong answer")
    assert all(f"y is wrong ({daemon.faulty})" in failure for failure in pool.failures)


def test_checker_sees_a_lost_denial(run):
    assert disruptions.add_denial(run)
    run.daemon.kill()
    shutil.rmtree(run.state / "denials")
    with pytest.raises(AssertionError, match="acknowledged denials are lost"):
        run.start()


def test_checker_sees_a_ban_that_does_not_bind(run):
    ban = run.ban(workload.BUSY).denials[0]
    run.client.call(remove_denials={"ids": [ban.id]})
    with (
        pytest.raises(AssertionError, match=f"denial {ban.id} did not bind"),
        ClientPool(run.daemon, workload.SHIPPED, seed=1) as run.pool,
    ):
        run.await_lease(workload.BUSY)


def test_clock_is_stepped(run):
    run.clock.step(-7200)
    assert run.ban_any().denials[0].created == pytest.approx(time.time() - 7200, abs=600)


def test_checker_sees_a_false_denial(run):
    sound = run.daemon.folder / "workspace.host"
    (sound / "kernel.c").write_text("#error planted\n")
    assert not run.client.call(reload_policy={}).error
    assert RmsNorm(run.client, (2, 80)).run(wait=True).reason == "compile_error"
    with pytest.raises(AssertionError, match="a false denial is permanent"):
        run.audit()
