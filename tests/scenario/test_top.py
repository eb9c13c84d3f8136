"""ovctl top: what it counts, and how it shows it."""

import os
import re
import shutil
import signal

from harness import both_backends, wait_until
from harness.leases import enrolled
from harness.metrics import metrics
from harness.rms_norm import RmsNorm
from harness.terminal import Terminal

LEASED = 'ovd_calls_total{op="rms_norm",route="leased"}'


def classes(daemon):
    return daemon.ovctl.json("top")["shapes"]


@both_backends
def test_calls_are_counted_by_class(daemon, client):
    times = [RmsNorm(client, (m, 512)).run(wait=True).kernel_us for m in (5, 7, 8)]
    times.append(RmsNorm(client, (6, 512)).run(reference=True).kernel_us)
    RmsNorm(client, (9, 512)).run(reference=True)
    RmsNorm(client, (8, 512)).run()

    rows = {row["shape"]["m"]: row for row in classes(daemon)}
    assert {m: (row["calls"], row["overridden"]) for m, row in rows.items()} == {
        8: (5, 4),
        16: (1, 0),
    }
    proof = client.explain("m=8 n=512 dtype=f32").candidates[0].proof
    assert abs(rows[8]["speedup"] * proof.kernel_us / proof.reference_us - 1) < 1e-6
    assert (rows[8]["share_overridden"], rows[8]["example"]["m"]) == (0.8, 5)
    assert rows[8]["kernel_us"] > sum(times)
    assert (rows[16]["speedup"], rows[16]["reason"]) == (None, "policy")

    line = next(line for line in daemon.ovctl("top").stdout.splitlines() if " 80% " in line)
    keys = re.findall(r"\w+=\S+", line)
    assert daemon.ovctl.json("explain", "rms_norm", *keys)["shape"] == rows[8]["shape"]


def test_leased_calls_count_once_and_outlast_their_client(daemon):
    holder, call = enrolled(daemon)
    lease = holder.ask(call, wait=True)
    holder.record(lease, calls=1000)
    for _ in range(2):
        (row,) = classes(daemon)
        assert (row["calls"], row["leased"], row["overridden"]) == (1000, 1000, 1000)
    proof = holder.client.explain("m=5 n=64 dtype=f32").candidates[0].proof
    assert abs(row["kernel_us"] / proof.kernel_us - 1000) < 1e-3

    holder.count = 0
    holder.record(lease, calls=1500)
    holder.client.close()
    wait_until(lambda: daemon.ovctl.json("status")["clients"] == 1, "the client to be gone")
    assert classes(daemon)[0]["leased"] == metrics(daemon)[LEASED] == 1500


def test_leased_calls_outlast_their_override(start_daemon):
    daemon = start_daemon(faulty="workspace", run="leased")
    folder = daemon.copy_faulty()
    holder, call = enrolled(daemon.restart())
    holder.record(holder.ask(call, wait=True), calls=7)
    shutil.rmtree(folder)
    daemon.change(use="auto")
    assert classes(daemon)[0]["leased"] == 7


def test_nonsense_in_a_ledger_is_not_counted(daemon):
    holder, call = enrolled(daemon)
    lease = holder.ask(call, wait=True)
    holder.record(lease, calls=5, class_id=b"")
    holder.record(lease, calls=5, override=b"another")
    for text in (b"m=8", b"\xff", lease.shape_class.replace("m=8", f"m={2**63 - 1}").encode()):
        holder.record(lease, calls=5, shape_class=text)
    for _ in range(2000):
        holder.record(lease, calls=1)
    assert [row["calls"] for row in classes(daemon)] == [2000]


def test_pending_work(start_daemon):
    daemon = start_daemon(faulty="unroll", compile_timeout="60s")
    assert RmsNorm(daemon.connect(), (1, 32768)).run().reason == "pending"
    wait_until(lambda: classes(daemon)[0]["pending"] == "compiling", "the compile to show")
    assert re.search(r" 1 compiling.*reference +compiling ", daemon.ovctl("top").stdout, re.S)


def test_live_view_updates_outlasts_the_daemon_and_restores_the_terminal(daemon, client):
    with Terminal(daemon.ovctl, "top", "--interval", "50ms", lines=8) as terminal:
        terminal.wait_for("No calls yet")
        assert not terminal.echoes()
        for n in range(1, 11):
            RmsNorm(client, (1, n)).run(reference=True)
        terminal.wait_for("10 classes")
        terminal.wait_for("CALLS/S")
        daemon.stop()
        terminal.wait_for("Waiting for the daemon")
        daemon.start()
        terminal.wait_for("No calls yet")
        terminal.type("q")
        assert terminal.finish() == 0
        assert terminal.echoes()
        assert terminal.shown.endswith("\033[?1049l")
        assert max(picture.count("\n") for picture in terminal.shown.split("\033[H")) == 7


def test_live_view_ends_on_a_signal(daemon):
    with Terminal(daemon.ovctl, "top", "--interval", "1h") as terminal:
        terminal.wait_for("No calls yet")
        os.kill(terminal.process.pid, signal.SIGINT)
        assert terminal.finish() == 0
        assert terminal.echoes()


def test_no_daemon(ovctl):
    for command in ("top", "health", "metrics", "shapes", "events"):
        assert not ovctl(command, status=3).stdout
