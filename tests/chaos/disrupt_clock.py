"""Disruptions of the daemon's clock, while timed bans are in force. See disruptions.py."""

from chaos import workload

HOUR_S = 3600
STEPS_S = [2 * HOUR_S, 72 * HOUR_S, 400 * 24 * HOUR_S, 50 * 365 * 24 * HOUR_S]
BRIEF_S = 90  # it ends only when the test lets time pass


def step(direction, run):
    """The date stays wrong through the disruptions that follow, restarts included."""
    run.ban_any(HOUR_S)
    run.ban({"m": run.random.randint(1, 8), "n": 64}, HOUR_S)
    true_now = run.clock.elapsed_s - run.clock.wall_s
    run.clock.step(true_now + direction * run.random.choice(STEPS_S))
    run.audit()
    return True


def _is_listed(run, denial):
    return denial.id in {listed.id for listed in run.audit()}


def outlast_ban(run):
    """A ban ends once the date and the uptime both say so. If it comes back, it is enforced."""
    run.free_disk()
    denial = run.ban(workload.BUSY, BRIEF_S).denials[0]
    jump = run.random.choice(STEPS_S[:3])
    run.clock.step(jump)
    run.await_calls(workload.BUSY)
    assert _is_listed(run, denial)
    run.clock.step(-2 * jump)
    run.checker.note_time_passing(BRIEF_S + 2)
    run.clock.pass_time(BRIEF_S + 2)
    assert _is_listed(run, denial), "a ban has ended before its date"
    run.clock.step(jump)
    assert not _is_listed(run, denial), "a ban has outlasted both clocks"

    run.await_lease(workload.BUSY)
    run.clock.step(-jump)
    if _is_listed(run, denial):
        run.checker.note_banned(denial)
        run.await_calls(workload.BUSY)
        run.remove_denials(lambda listed: listed.id == denial.id)
    run.clock.step(jump)
    return True
