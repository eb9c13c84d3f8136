"""The disruptions of a chaos run. Each returns whether it really happened."""

import contextlib
import os
import shutil
import signal
import time
from functools import partial

from chaos import descendants, disrupt_clock, disrupt_files, workload
from chaos.client_pool import ALLOWANCE_S
from harness import wait_until

FIND_CHILD_S = 2
BURST_S = 1
BUSY_KILLS = 6


def _victims(run, role):
    """A compiler's own children count as compilers."""
    found = [child for child in descendants.of(run.daemon.pid) if child.name == f"ovd-{role}"]
    return found + [child for parent in found for child in descendants.of(parent.pid)]


def _send(pidfd, number):
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(pidfd, number)
        return True
    return False


def _resume(pidfd):
    _send(pidfd, signal.SIGCONT)
    os.close(pidfd)


def _signal(run, pid, number, resume_after_s):
    if (pidfd := descendants.open_pidfd(run.daemon.pid, pid)) is None:
        return False
    landed = _send(pidfd, number)
    run.in_background(resume_after_s, partial(_resume, pidfd))
    run.signals += landed
    return landed


def signal_child(role, number, run):
    """All but executors come and go, so one may have to be given work first."""
    if role == "store":
        run.ban_any()
    elif role != "executor" and not _victims(run, role):
        run.make_work()
    deadline = time.monotonic() + FIND_CHILD_S
    while not (victims := _victims(run, role)):
        if time.monotonic() > deadline:
            return False
        run.idle(0.005)
    # Some die as they start, and some in the middle of their work.
    run.idle(run.random.choice([0, 0, 0.03]))
    victim = run.random.choice(_victims(run, role) or victims)
    # The longest stop outlasts a planner's deadline and a launch's.
    return _signal(run, victim.pid, number, run.random.choice([0.05, 0.5, 2.5]))


def signal_burst(run):
    """Signals in quick succession, so that some fall in the recovery from others."""
    run.make_work()
    landed, end = 0, time.monotonic() + BURST_S
    while time.monotonic() < end:
        if children := descendants.of(run.daemon.pid):
            victim = run.random.choice(children)
            number = run.random.choice([signal.SIGKILL, signal.SIGSTOP])
            landed += _signal(run, victim.pid, number, run.random.uniform(0, 0.4))
        run.idle(run.random.uniform(0, 0.05))
    return landed > 1


def kill_busy_executor(run):
    """An executor is mostly idle. This lets calls pile up, and kills it as it runs them."""
    landed = 0
    for _ in range(BUSY_KILLS):
        run.idle(0.05)
        for victim in _victims(run, "executor"):
            if (pidfd := descendants.open_pidfd(run.daemon.pid, victim.pid)) is not None:
                _send(pidfd, signal.SIGSTOP)
                time.sleep(0.05)
                _send(pidfd, signal.SIGCONT)
                time.sleep(run.random.uniform(0, 0.002))
                landed += _send(pidfd, signal.SIGKILL)
                os.close(pidfd)
    run.signals += landed
    return landed > 0


def kill_supervisor(run):
    # It dies just after an acknowledgement, when that is the most at risk.
    run.audit()
    run.ban_any()
    run.daemon.kill()
    if run.random.random() < 0.25:
        shutil.rmtree(run.state / "cache", ignore_errors=True)
    if run.random.random() < 0.5:
        # Its successor dies while it opens the state.
        run.write_policy()
        run.daemon.spawn()
        time.sleep(run.random.uniform(0, 0.05))
        run.daemon.kill()
    run.start()
    return True


def stop_supervisor(run):
    """The first stop is so long that a call which waited it out would be seen to be late."""
    first = not run.done["stop supervisor"]
    run.daemon.freeze()
    time.sleep(ALLOWANCE_S[run.daemon.backend] + 0.5 if first else run.random.uniform(0, 1.2))
    run.daemon.thaw()
    return True


def _await_policy(run, valid):
    wait_until(lambda: bool(run.client.status().policy.error) != valid, "the policy to be read")
    return True


def write_valid_policy(run):
    run.write_policy(run.random.choice(workload.POLICY_DEFAULTS))
    return _await_policy(run, valid=True)


def write_invalid_policy(run):
    run.daemon.write_policy(run.random.choice(workload.INVALID_POLICIES))
    return _await_policy(run, valid=False)


def add_denial(run):
    return not run.ban_any(run.random.choice([None, disrupt_clock.HOUR_S])).warning


def ban_by_policy(run):
    run.ban_by_policy([{"m": run.random.randint(1, 8), "n": 64}])
    return True


def remove_denials(run):
    return run.remove_denials(lambda _: run.random.random() < 0.5)


def fill_disk(run):
    """Denials use up the database's free pages. It counts once the disk has ever refused one."""
    run.checker.begin_unsaved()
    run.volume.fill()
    for _ in range(100):
        if run.ban_any(note="x" * 1000).warning:
            break
    # With a little room, a compile gets further before it fails.
    run.volume.give_back(run.random.randrange(24) * 4096)
    run.make_work()
    run.later(run.random.uniform(0.3, 2), run.volume.free)
    return run.checker.warnings > 0


def by_name(with_restarts, disk):
    actions = {
        f"{verb} {role}": partial(signal_child, role, number)
        for role in ("compiler", "planner", "executor", "trial", "store")
        for verb, number in (("kill", signal.SIGKILL), ("stop", signal.SIGSTOP))
    }
    actions |= {
        "kill busy executor": kill_busy_executor,
        "signal burst": signal_burst,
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
    if with_restarts:
        actions |= {
            "kill supervisor": kill_supervisor,
            "damage stopped state": disrupt_files.damage_stopped_state,
            "clock forward": partial(disrupt_clock.step, 1),
            "clock back": partial(disrupt_clock.step, -1),
            "outlast ban": disrupt_clock.outlast_ban,
        }
    if disk:
        actions["fill disk"] = fill_disk
    return actions
