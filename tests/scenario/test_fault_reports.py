"""What a client leaves in its ledger, and the classes that then run isolated for its user."""

import contextlib
import faulthandler
import fcntl
import json
import os
import pwd
import re
import resource
import signal
import socket

import pytest

from harness import BUILD, both_backends, wait_until
from harness.leases import MAX_RECORDS, TOKEN, Holder, enrolled
from harness.processes import OWN_COMMAND
from harness.rms_norm import RmsNorm
from harness.users import NOBODY, acting_as, needs_root, start_with_group
from harness.wire import Client, WireError

pytestmark = pytest.mark.warm_cache

DIED = "the process died inside the kernel"
ILLEGAL_ADDRESS = 700
LINUX = tuple(int(number) for number in re.findall(r"\d+", os.uname().release)[:2])


def report(daemon, sizes=(5, 64), **record):
    """A client takes a lease, and goes with this in its ledger. Returns the lease."""
    holder, call = enrolled(daemon, sizes)
    lease = holder.ask(call, wait=True)
    holder.record(lease, **(record or {"running": 1}))
    holder.client.close()
    return lease


@both_backends
def test_reported_class_runs_isolated_until_cleared(start_daemon):
    daemon = start_daemon(run="leased")
    holder, call = enrolled(daemon, (7, 64))
    lease = report(daemon, fault=ILLEGAL_ADDRESS)
    after = holder.ask(call)
    assert (after.route, after.outcome.served_by) == ("isolated", daemon.shipped)
    assert lease.generation != after.generation == holder.generation
    (fault,) = holder.client.faults()
    assert (fault.uid, fault.pid, fault.class_id) == (os.geteuid(), os.getpid(), lease.class_id)
    assert "CUDA error 700" in fault.detail
    assert fault.id in after.outcome.detail
    assert f"fault report {fault.id}" in daemon.log()

    assert holder.ask(RmsNorm(holder.client, (9, 64)), wait=True).route == "leased"
    assert call.run().served_by == daemon.shipped
    assert not holder.client.denials()

    daemon.kill()
    holder, call = enrolled(daemon.start())
    before = holder.ask(call, wait=True)
    assert (before.route, holder.client.status().faults) == ("isolated", 1)
    assert list(holder.client.call(clear_faults={"ids": [fault.id]}).faults) == [fault]
    assert holder.generation != before.generation
    assert (holder.ask(call).route, holder.client.status().faults) == ("leased", 0)
    daemon.kill()
    assert not daemon.start().connect().faults()


def die_inside_a_kernel(daemon, how, uid=None):
    """Returns the pid of a process that has ended by that signal, and is yet to be reaped."""
    pid = os.fork()
    if not pid:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if uid:
                os.setgid(uid)
                os.setuid(uid)
            holder, call = enrolled(daemon)
            holder.record(holder.ask(call, wait=True), running=1)
            signal.raise_signal(how)
        finally:
            os._exit(1)
    assert os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT).si_status == how
    return pid


@needs_root
@pytest.mark.skipif(LINUX < (6, 16), reason="Linux does not tell how another user's process ended")
def test_death_of_a_process_that_the_daemon_may_not_trace(make_daemon):
    daemon = make_daemon(args=["--group", str(NOBODY)])
    daemon.wrapper = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
    daemon.folder.chmod(0o755)
    client = daemon.start().connect()
    for how, reports in (signal.SIGTERM, 0), (signal.SIGSEGV, 1):
        pid = die_inside_a_kernel(daemon, how, NOBODY)
        assert not client.faults()
        os.waitpid(pid, 0)
        assert len(client.faults()) == reports


def test_process_that_dies_inside_a_kernel(daemon, client):
    pid = die_inside_a_kernel(daemon, signal.SIGTERM)
    assert not client.faults()
    os.waitpid(pid, 0)
    pid = die_inside_a_kernel(daemon, signal.SIGSEGV)
    os.waitpid(pid, 0)
    (fault,) = client.faults()
    assert (fault.pid, fault.detail, fault.override) == (pid, DIED, daemon.shipped)
    assert fault.command.startswith(OWN_COMMAND)


def exit_inside_a_kernel(daemon, status, handled):
    """With `handled`, it exits as that signal's handler would: the signal is caught and blocked."""
    pid = os.fork()
    if not pid:
        try:
            faulthandler.disable()
            for number in (signal.SIGSEGV, signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: None)
            holder, call = enrolled(daemon)
            holder.record(holder.ask(call, wait=True), running=1)
            signal.pthread_sigmask(signal.SIG_SETMASK, [handled] if handled else [])
            os._exit(status)
        finally:
            os._exit(99)
    assert os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT).si_status == status
    return pid


def test_exit_inside_a_kernel(daemon, client):
    for status, handled, reports in (
        (128 + signal.SIGSEGV, None, 1),
        (128 + signal.SIGABRT, None, 1),
        (1, None, 1),
        (255, None, 1),
        (0, signal.SIGSEGV, 1),
        (0, None, 0),
        (128 + signal.SIGTERM, None, 0),
        (128 + signal.SIGINT, None, 0),
        (128 + signal.SIGHUP, None, 0),
        (1, signal.SIGTERM, 0),
    ):
        pid = exit_inside_a_kernel(daemon, status, handled)
        assert len(client.faults()) == reports, (status, handled)
        os.waitpid(pid, 0)
        client.call(clear_faults={"all": True})


def test_report_lasts_as_long_as_the_kernels_code(make_daemon):
    daemon = make_daemon(faulty="fault", run="leased")
    folder = daemon.copy_faulty()

    def route_after(name, text):
        with (folder / name).open("a") as file:
            file.write(text)
        daemon.change()
        holder, call = enrolled(daemon)
        return holder.ask(call, wait=True).route

    report(daemon.start(), fault=ILLEGAL_ADDRESS)
    assert route_after("NOTES.md", "It crashed a job.") == "isolated"
    holder, call = enrolled(daemon.restart(), (9, 64))
    assert holder.ask(call, wait=True).route == "leased"
    assert route_after("kernel.c", "/* It crashed a job. */\n") == "isolated"
    holder.client.call(clear_faults={"all": True})
    assert route_after("NOTES.md", "") == "leased"
    report(daemon, fault=ILLEGAL_ADDRESS)
    assert route_after("kernel.c", "int mended;\n") == "leased"


def test_report_from_a_fault_file_names_the_code(daemon):
    holder, call = enrolled(daemon)
    lease = holder.ask(call, wait=True)
    holder.open_fault_file()
    daemon.stop()
    holder.save_fault(0, lease.class_id.encode(), ILLEGAL_ADDRESS)
    (fault,) = daemon.start().connect().faults()
    assert fault.code_hash


def test_request_after_a_death_sees_it_before_the_loop_does(daemon):
    doomed, call = enrolled(daemon)
    holder, _ = enrolled(daemon)
    doomed.record(doomed.ask(call, wait=True), running=1)
    daemon.freeze()
    # The daemon reads one frame from each client in a turn, so these hold back the end of file.
    for _ in range(20):
        doomed.client.send(release_buffer={"id": 999})
    doomed.client.close()
    request = holder.client.send(ask_lease={"call": call.message()})
    daemon.thaw()
    assert holder.client.result(request).route == "isolated"


@pytest.mark.parametrize("end", ["token cleared", "other token", "half closed", "dropped", "stop"])
def test_running_counts_only_in_a_death_but_a_fault_always(daemon, end):
    holder, call = enrolled(daemon)
    holder.record(holder.ask(call, wait=True), running=1)
    faulted = holder.ask(RmsNorm(holder.client, (9, 64)), wait=True)
    holder.record(faulted, fault=ILLEGAL_ADDRESS)
    assert not holder.client.faults()
    if "token" in end:
        holder.set_header(token=TOKEN + 1 if end == "other token" else 0)
        holder.client.close()
    elif end == "half closed":
        holder.client.socket.shutdown(socket.SHUT_WR)
    elif end == "dropped":
        holder.client.send_bytes(bytes(4))
        holder.client.until_eof()
    else:
        daemon.restart()
    assert [fault.class_id for fault in daemon.connect().faults()] == [faulted.class_id]


def test_idle_leases_and_repeats_report_nothing(daemon):
    holder, _ = enrolled(daemon)
    report(daemon, calls=5, captured=1)
    assert not holder.client.faults()
    report(daemon)
    first, generation = holder.client.faults(), holder.generation
    report(daemon, fault=ILLEGAL_ADDRESS)
    assert (holder.client.faults(), holder.generation) == (first, generation)
    assert holder.client.status().faults == len(first) == 1


def test_ledger_is_not_trusted(daemon, client):
    holder, call = enrolled(daemon)
    lease = holder.ask(call, wait=True)
    for class_id in (b"", b"~format", b"0" * 16, b"f" * 24, lease.class_id.encode() + b"0"):
        holder.record(lease, running=1, fault=1, class_id=class_id)
    holder.record(lease, fault=1, override=b"x" * 64, variant=b"", shape_class=b"\x1b\xff" * 192)
    holder.ledger[-576 * 100 :] = b"\xff" * (576 * 100)
    holder.set_header(count=2**64 - 1)
    holder.client.close()
    (fault,) = client.faults()
    assert (fault.override, fault.variant) == (daemon.shipped, lease.variant)
    assert fault.shape_class == "?" * 383
    assert "cannot read" not in daemon.log()


def test_last_record_is_read(daemon, client):
    holder, call = enrolled(daemon)
    holder.count = MAX_RECORDS - 1
    holder.record(holder.ask(call, wait=True), running=1)
    holder.client.close()
    assert len(client.faults()) == 1


@needs_root
def test_report_binds_and_shows_to_its_own_user(make_daemon):
    daemon = start_with_group(make_daemon, NOBODY)
    with acting_as(NOBODY, NOBODY):
        member, call = enrolled(daemon)
    root, _ = enrolled(daemon)
    keys = report(daemon).shape_class
    assert (root.ask(call).route, member.ask(call).route) == ("isolated", "leased")
    assert (root.client.explain(keys).route, member.client.explain(keys).route) == (
        "isolated",
        "leased",
    )
    assert not member.client.faults()

    with acting_as(NOBODY, NOBODY):
        report(daemon)
    assert [fault.uid for fault in member.client.faults()] == [NOBODY]
    assert {fault.uid for fault in root.client.faults()} == {0, NOBODY}


@needs_root
def test_fault_file_reports_for_its_own_user_alone(make_daemon):
    daemon = start_with_group(make_daemon, NOBODY)
    with acting_as(NOBODY, NOBODY):
        member, call = enrolled(daemon)
    lease = member.ask(call, wait=True)
    member.open_fault_file()
    with pytest.raises(WireError, match="only one fault file"):
        member.open_fault_file()
    daemon.stop()
    member.save_fault(0, b"f" * 24, ILLEGAL_ADDRESS)
    member.save_fault(5119, lease.class_id.encode(), ILLEGAL_ADDRESS)
    notes = daemon.state / "jobs" / "0-1-notes"
    notes.write_text("a year of notes")
    member.client.close()

    (fault,) = daemon.start().connect().faults()
    assert (fault.uid, fault.pid, fault.class_id) == (NOBODY, os.getpid(), lease.class_id)
    assert fault.command.startswith(OWN_COMMAND)
    assert list(notes.parent.iterdir()) == [notes]


def test_oversized_fault_file_is_cut_back(daemon):
    holder, _ = enrolled(daemon)
    holder.open_fault_file()
    os.pwrite(holder.fault_fd, bytes(8 << 20), 0)
    wait_until(lambda: os.fstat(holder.fault_fd).st_size == 256 + 5120 * 416, "the cut")


def test_slow_fault_file_holds_up_no_request(make_daemon):
    """The daemon's mkdir of jobs/ waits until the test closes a FIFO."""
    daemon = make_daemon()
    gate, library = daemon.folder / "gate", BUILD / "tests/libslow_mkdir.so"
    os.mkfifo(gate)
    daemon.env |= {"LD_PRELOAD": str(library), "SLOW_MKDIR_GATE": str(gate)}
    daemon.env["ASAN_OPTIONS"] = daemon.env.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    holder, call = enrolled(daemon.start())
    opening = holder.client.send(open_fault_file={})
    with gate.open("w"):
        assert holder.ask(call, wait=True).route == "leased"
        with pytest.raises(WireError, match=r"ERROR_SYSTEM.*not responding"):
            holder.client.result(opening)


def test_fault_files_are_limited(daemon):
    """Files count for as long as their clients hold them, so here the test does."""
    daemon.stop()
    (daemon.state / "jobs").mkdir()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as files:
        for pid in range(1024):
            path = daemon.state / f"jobs/{os.geteuid()}-{pid}-00000000.faults"
            fcntl.flock(files.enter_context(path.open("w")), fcntl.LOCK_EX)
        holder, call = enrolled(daemon.start())
        with pytest.raises(WireError, match=r"ERROR_LIMIT.*1024 fault files"):
            holder.open_fault_file()
        assert holder.ask(call, wait=True).route == "leased"
    wait_until(lambda: len(os.listdir(daemon.state / "jobs")) < 1000, "files to be removed")
    holder.open_fault_file()


@needs_root
def test_more_reports_than_a_page_holds(make_daemon):
    daemon = start_with_group(make_daemon, NOBODY)
    holder, call = enrolled(daemon)
    lease = holder.ask(call, wait=True)
    users = range(50_000, 51_500)
    for uid in users:
        with acting_as(uid, NOBODY):
            client = Client(daemon.socket)
        with client:
            Holder(client).record(lease, running=1)
    faults = daemon.ovctl.json("fault", "list")
    assert sorted(fault["uid"] for fault in faults) == list(users)

    starts = [fault["id"][:4] for fault in faults]
    shared = next(start for start in starts if starts.count(start) > 1)
    assert "more than one" in daemon.ovctl("fault", "clear", shared, status=1).stderr
    assert daemon.ovctl("fault", "clear", "--all").stdout.endswith("\nCleared 500 more.\n")
    assert not holder.client.faults()


def test_ovctl_lists_explains_and_clears(daemon):
    ovctl = daemon.ovctl
    assert ovctl("fault", "list").stdout == "No fault reports.\n"
    keys = report(daemon).shape_class
    (fault,) = ovctl.json("fault", "list")
    assert " ".join(f"{key}={value}" for key, value in fault["shape"].items()) == keys
    assert (fault["shape"]["m"], fault["user"]) == (8, pwd.getpwuid(os.geteuid()).pw_name)
    text = ovctl("fault", "list").stdout
    assert all(part in text for part in (fault["id"], fault["keys"], DIED, fault["command"]))
    assert fault["keys"] == keys.replace("m=8", "m=5..8")
    assert re.search(r"^faults +1$", ovctl("status").stdout, re.MULTILINE)
    assert ovctl.json("status")["health"] == "ok"
    explain = ("explain", "rms_norm", *keys.split())
    assert re.search(rf"^route +isolated, because .*{fault['id']}", ovctl(*explain).stdout, re.M)

    assert "too short" in ovctl("fault", "clear", fault["id"][:3], status=1).stderr
    assert "'nonesuch'" in ovctl("fault", "clear", fault["id"], "nonesuch", status=1).stderr
    cleared = ovctl.json("fault", "clear", fault["id"][:4], fault["id"])
    assert cleared == {"cleared": [fault], "omitted": 0, "warning": None}
    answer = ovctl.json(*explain)
    assert (answer["route"], answer["route_detail"]) == ("leased", None)
    assert ovctl.json("explain", "rms_norm", "layout=strided")["route"] == "declined"

    report(daemon)
    report(daemon, (9, 64))
    with pytest.raises(WireError, match=r"ERROR_INVALID.*not both"):
        daemon.connect().call(clear_faults={"all": True, "ids": [fault["id"]]})
    assert ovctl("fault", "clear", "--all").stdout.count("Cleared") == 2
    assert ovctl.json("status")["faults"] == 0


def test_report_that_is_not_on_disk_holds_in_memory(daemon):
    # One that is on disk, as clearing only the other would leave nothing to write.
    report(daemon, (5, 32))
    wait_until(daemon.connect().faults, "the first report")
    holder, call = enrolled(daemon.restart())
    holder.ask(call, wait=True)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    report(daemon)
    assert holder.ask(call).route == "isolated"
    problem = "faults are held in memory only"
    wait_until(lambda: problem in str(holder.client.status().problems), "status to say so")
    done = daemon.ovctl("fault", "clear", "--all", "--json")
    assert problem in json.loads(done.stdout)["warning"] in done.stderr
