"""What the daemon makes of the hangs in a client's fault file, and how their reports end."""

import os

import pytest

from harness import stays_true, wait_until
from harness.clock import Clock
from harness.leases import enrolled
from harness.metrics import metrics

pytestmark = pytest.mark.warm_cache

HUNG, STALLED, RESUMED = 0x80000001, 0x80000002, 0x80000003
ILLEGAL_ADDRESS = 700


class Job:
    """A client that holds a lease, and has a fault file."""

    def __init__(self, daemon):
        self.holder, self.call = enrolled(daemon)
        self.holder.open_fault_file()
        self.lease = self.holder.ask(self.call, wait=True)
        self.holder.record(self.lease, leased=self.lease.route == "leased")

    def save(self, fault):
        self.holder.save_fault(1024, self.lease.class_id.encode(), fault)

    def ask(self):
        return self.holder.ask(self.call, wait=True)

    def die(self):
        self.holder.client.close()


def await_report(client, condition=lambda fault: True):
    (fault,) = wait_until(lambda: list(filter(condition, client.faults())), "a report")
    return fault


def reports_after(job, calls):
    """Makes clean calls, as the job's user."""
    client, message = job.holder.client, job.call.message()
    for _ in range(calls):
        assert client.call(run=message).served_by == job.lease.outcome.served_by
    return client.faults()


def test_stop_binds_only_new_jobs_and_is_withdrawn(daemon, client):
    job = Job(daemon)
    generation = job.holder.generation
    job.save(STALLED)
    assert await_report(client).hang.provisional
    assert (job.holder.generation, job.ask().route) == (generation, "leased")
    newcomer = Job(daemon)
    assert newcomer.lease.route == "isolated"
    assert "hang suspected" in newcomer.lease.outcome.detail

    job.save(RESUMED)
    wait_until(lambda: not client.faults(), "the withdrawal")
    assert newcomer.holder.generation != newcomer.lease.generation
    lease = newcomer.ask()
    assert (lease.route, lease.suspect) == ("leased", False)
    job.die()
    stays_true(lambda: not client.faults(), "no report")
    assert "withdrawn" in daemon.log()


def test_stop_is_followed_across_a_restart(daemon):
    job = Job(daemon)
    job.save(STALLED)
    client = daemon.restart().connect()
    assert await_report(client).hang.provisional
    job.save(RESUMED)
    wait_until(lambda: not client.faults(), "the withdrawal")


def test_stop_is_final_once_its_job_dies(daemon, client):
    job, other = Job(daemon), Job(daemon)
    job.save(STALLED)
    job.die()
    assert "the job ended" in await_report(client, lambda fault: not fault.hang.provisional).detail
    assert other.ask().route == "isolated"
    other.save(RESUMED)
    other.die()
    assert len(daemon.restart().connect().faults()) == 1


def test_clean_calls_clear_a_report_and_a_repeat_needs_more(daemon, client):
    job = Job(daemon)
    job.save(HUNG)
    fault = await_report(client)
    assert (fault.pid, fault.hang.clean_calls_needed) == (os.getpid(), 1000)
    assert metrics(daemon)["ovd_hang_reports"] == 1
    assert reports_after(job, 3)
    assert "3 of 1000 clean calls" in daemon.ovctl("fault", "list").stdout
    (listed,) = daemon.ovctl.json("fault", "list")
    assert listed["hang"] == {
        "provisional": False,
        "suspected": False,
        "repeats": 0,
        "clean_calls": 3,
        "clean_calls_needed": 1000,
    }

    job = Job(daemon.restart())
    assert reports_after(job, 96)
    assert not reports_after(job, 901)
    assert job.holder.generation != job.lease.generation
    assert metrics(daemon)["ovd_fault_reports"] == metrics(daemon)["ovd_hang_reports"] == 0
    assert "no fault report" in daemon.ovctl("fault", "clear", fault.id, status=1).stderr

    job = Job(daemon.restart())
    client = job.holder.client
    assert (job.lease.route, job.lease.suspect, client.status().faults) == ("leased", True, 0)
    job.save(STALLED)
    await_report(client)
    job.save(RESUMED)
    wait_until(lambda: not client.faults(), "the withdrawal")
    job.save(HUNG)
    hang = await_report(client).hang
    assert (hang.repeats, hang.clean_calls, hang.clean_calls_needed) == (1, 0, 100_000)
    assert reports_after(job, 1000)

    client.call(clear_faults={"all": True})
    lease = job.ask()
    assert (lease.route, lease.suspect) == ("leased", False)


def test_suspicions_end_with_time_and_only_known_hangs_escalate(daemon):
    daemon.stop()
    clock = Clock(daemon)
    client = daemon.start().connect()
    survivor = Job(daemon)

    def kill_in_a_collective():
        job = Job(daemon)
        job.save(STALLED)
        job.die()
        return await_report(client, lambda fault: not fault.hang.provisional).hang

    for calls, seconds in (1000, 600), (3000, 1800), (3000, 1800):
        hang = kill_in_a_collective()
        assert (hang.suspected, hang.repeats, hang.clean_calls_needed) == (True, 0, calls)
        clock.pass_time(seconds - 100)
        lease = survivor.ask()
        assert lease.route == "isolated"
        assert 0 < lease.recheck_ms <= 100_000
        clock.pass_time(100)
        lease = survivor.ask()
        assert (lease.route, lease.suspect, len(client.faults())) == ("leased", True, 0)

    kill_in_a_collective()
    assert "with time or calls" in daemon.ovctl("fault", "list").stdout
    survivor.save(HUNG)
    hang = await_report(client, lambda fault: not fault.hang.suspected).hang
    assert (hang.repeats, hang.clean_calls_needed) == (1, 100_000)
    clock.pass_time(30 * 24 * 3600)
    assert survivor.ask().route == "isolated"


def test_crash_replaces_a_stop_and_does_not_clear_itself(daemon, client):
    stopped, crashing = Job(daemon), Job(daemon)
    stopped.save(STALLED)
    await_report(client)
    crashing.holder.record(crashing.lease, fault=ILLEGAL_ADDRESS)
    crashing.die()
    stopped.save(RESUMED)
    assert reports_after(stopped, 1000)
    (listed,) = daemon.ovctl.json("fault", "list")
    assert (listed["hang"], "CUDA error 700" in listed["detail"]) == (None, True)


def test_client_without_a_fault_file_reports_by_its_ledger(daemon, client):
    holder, call = enrolled(daemon)
    holder.record(holder.ask(call, wait=True), running=1, fault=HUNG)
    holder.client.close()
    (fault,) = client.faults()
    assert fault.detail.startswith("hang: ")
