"""What is done to the daemon's clock, under timed bans. See disruptions.py."""

from chaos import workload

HOUR_S = 3600
STEPS_S = [2 * HOUR_S, 72 * HOUR_S, 400 * 24 * HOUR_S, 50 * 365 * 24 * HOUR_S]
BRIEF_S = 90  # it ends only when the test lets time pass


def step(direction, stage):
    """The date stays wrong through the cards that follow, restarts included."""
    stage.ban_any(HOUR_S)
    stage.ban({"m": stage.random.randint(1, 8), "n": 64}, HOUR_S)
    true_now = stage.clock.elapsed_s - stage.clock.wall_s
    stage.clock.step(true_now + direction * stage.random.choice(STEPS_S))
    stage.audit()
    return True


def _is_listed(stage, denial):
    return denial.id in {listed.id for listed in stage.audit()}


def outlast_ban(stage):
    """A ban ends once the date and the uptime both say so. If a step brings it back, it binds."""
    stage.free_disk()
    denial = stage.ban(workload.BUSY, BRIEF_S).denials[0]
    jump = stage.random.choice(STEPS_S[:3])
    stage.clock.step(jump)
    stage.await_calls(workload.BUSY)
    assert _is_listed(stage, denial)
    stage.clock.step(-2 * jump)
    stage.ledger.note_time_passing(BRIEF_S + 2)
    stage.clock.pass_time(BRIEF_S + 2)
    assert _is_listed(stage, denial), "a ban has ended before its date"
    stage.clock.step(jump)
    assert not _is_listed(stage, denial), "a ban has outlasted both clocks"

    stage.await_lease(workload.BUSY)
    stage.clock.step(-jump)
    if _is_listed(stage, denial):
        stage.ledger.note_banned(denial)
        stage.await_calls(workload.BUSY)
        stage.forgive(lambda listed: listed.id == denial.id)
    stage.clock.step(jump)
    return True
