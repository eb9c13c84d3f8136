"""The things that are done to a daemon. Each gives whether it really happened."""

import contextlib
import os
import shutil
import signal
import time
from functools import partial

from chaos import descendants, disrupt_clock, disrupt_files, workload
from chaos.client_pool import ALLOWANCE_S
from harness import wait_until

HUNT_S = 2
VOLLEY_S = 1
AMBUSHES = 6


def _victims(stage, role):
    """A compiler's own children count as compilers."""
    found = [child for child in descendants.of(stage.daemon.pid) if child.name == f"ovd-{role}"]
    return found + [child for parent in found for child in descendants.of(parent.pid)]


def _send(pidfd, number):
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(pidfd, number)
        return True
    return False


def _resume(pidfd):
    _send(pidfd, signal.SIGCONT)
    os.close(pidfd)


def _signal(stage, pid, number, resume_after_s):
    if (pidfd := descendants.pin(stage.daemon.pid, pid)) is None:
        return False
    landed = _send(pidfd, number)
    stage.in_background(resume_after_s, partial(_resume, pidfd))
    stage.signals += landed
    return landed


def strike(role, number, stage):
    """All but executors come and go, so one may have to be given work first."""
    if role == "store":
        stage.ban_any()
    elif role != "executor" and not _victims(stage, role):
        stage.make_work()
    deadline = time.monotonic() + HUNT_S
    while not (victims := _victims(stage, role)):
        if time.monotonic() > deadline:
            return False
        stage.idle(0.005)
    # Some die as they start, and some in the thick of their work.
    stage.idle(stage.random.choice([0, 0, 0.03]))
    victim = stage.random.choice(_victims(stage, role) or victims)
    # The longest stop outlasts a planner's deadline and a launch's.
    return _signal(stage, victim.pid, number, stage.random.choice([0.05, 0.5, 2.5]))


def volley(stage):
    """Signals in quick succession, so that some fall in the recovery from others."""
    stage.make_work()
    landed, end = 0, time.monotonic() + VOLLEY_S
    while time.monotonic() < end:
        if children := descendants.of(stage.daemon.pid):
            victim = stage.random.choice(children)
            number = stage.random.choice([signal.SIGKILL, signal.SIGSTOP])
            landed += _signal(stage, victim.pid, number, stage.random.uniform(0, 0.4))
        stage.idle(stage.random.uniform(0, 0.05))
    return landed > 1


def ambush(stage):
    """An executor is mostly idle. This lets calls pile up, and kills it as it works them off."""
    landed = 0
    for _ in range(AMBUSHES):
        stage.idle(0.05)
        for victim in _victims(stage, "executor"):
            if (pidfd := descendants.pin(stage.daemon.pid, victim.pid)) is not None:
                _send(pidfd, signal.SIGSTOP)
                time.sleep(0.05)
                _send(pidfd, signal.SIGCONT)
                time.sleep(stage.random.uniform(0, 0.002))
                landed += _send(pidfd, signal.SIGKILL)
                os.close(pidfd)
    stage.signals += landed
    return landed > 0


def kill_supervisor(stage):
    # It dies just after an acknowledgement, when that is the most at risk.
    stage.audit()
    stage.ban_any()
    stage.daemon.kill()
    if stage.random.random() < 0.25:
        shutil.rmtree(stage.state / "cache", ignore_errors=True)
    if stage.random.random() < 0.5:
        # Its successor dies while it opens the state.
        stage.write_policy()
        stage.daemon.spawn()
        time.sleep(stage.random.uniform(0, 0.05))
        stage.daemon.kill()
    stage.start()
    return True


def stop_supervisor(stage):
    """The first stop is so long that a call which waited it out would be seen to be late."""
    first = not stage.done["stop supervisor"]
    stage.daemon.freeze()
    time.sleep(ALLOWANCE_S[stage.daemon.backend] + 0.5 if first else stage.random.uniform(0, 1.2))
    stage.daemon.thaw()
    return True


def _await_policy(stage, valid):
    wait_until(lambda: bool(stage.client.status().policy.error) != valid, "the policy to be read")
    return True


def write_valid_policy(stage):
    stage.write_policy(stage.random.choice(workload.MOODS))
    return _await_policy(stage, valid=True)


def write_invalid_policy(stage):
    stage.daemon.write_policy(stage.random.choice(workload.INVALID_POLICIES))
    return _await_policy(stage, valid=False)


def add_denial(stage):
    return not stage.ban_any(stage.random.choice([None, disrupt_clock.HOUR_S])).warning


def ban_by_policy(stage):
    stage.ban_by_policy([{"m": stage.random.randint(1, 8), "n": 64}])
    return True


def remove_denials(stage):
    return stage.forgive(lambda _: stage.random.random() < 0.5)


def fill_disk(stage):
    """Denials use up the database's free pages. It counts once the disk has ever refused one."""
    stage.ledger.begin_doubt()
    stage.volume.fill()
    for _ in range(100):
        if stage.ban_any(note="x" * 1000).warning:
            break
    # With a little room, a compile gets further before it fails.
    stage.volume.give_back(stage.random.randrange(24) * 4096)
    stage.make_work()
    stage.later(stage.random.uniform(0.3, 2), stage.volume.free)
    return stage.ledger.warnings > 0


def deck(stormy, disk):
    cards = {
        f"{verb} {role}": partial(strike, role, number)
        for role in ("compiler", "planner", "executor", "trial", "store")
        for verb, number in (("kill", signal.SIGKILL), ("stop", signal.SIGSTOP))
    }
    cards |= {
        "ambush": ambush,
        "volley": volley,
        "stop supervisor": stop_supervisor,
        "valid policy": write_valid_policy,
        "invalid policy": write_invalid_policy,
        "add denial": add_denial,
        "policy ban": ban_by_policy,
        "remove denials": remove_denials,
        "damage state": disrupt_files.damage_state,
        "remove state": disrupt_files.remove_state,
        "remove parts of state": disrupt_files.remove_parts_of_state,
        "remove socket": disrupt_files.remove_socket,
        "damage generation": disrupt_files.damage_generation,
    }
    if stormy:
        cards |= {
            "kill supervisor": kill_supervisor,
            "damage stopped state": disrupt_files.damage_stopped_state,
            "clock forward": partial(disrupt_clock.step, 1),
            "clock back": partial(disrupt_clock.step, -1),
            "outlast ban": disrupt_clock.outlast_ban,
        }
    if disk:
        cards["fill disk"] = fill_disk
    return cards
