"""Metrics and health, from ovctl and over HTTP, and the example alerts."""

import os
import re
import shutil
import signal
import socket
import subprocess

import pytest

from harness import ROOT, both_backends, wait_until
from harness.metrics import fetch, http_port, metrics, samples
from harness.rms_norm import RmsNorm

HTTP = ["--http", "127.0.0.1:0"]
PROMTOOL = shutil.which("promtool") or shutil.which(ROOT / ".venv/bin/promtool")
needs_promtool = pytest.mark.skipif(not PROMTOOL, reason="no promtool")


def promtool(*args, text=""):
    done = subprocess.run([PROMTOOL, *args], input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


@both_backends
def test_they_follow_the_calls_and_keep_their_labels(start_daemon):
    daemon = start_daemon(faulty="fault", args=HTTP)
    client, before = daemon.connect(), metrics(daemon)
    RmsNorm(client, (3, 64)).run(wait=True)
    RmsNorm(client, (3, 64), magic=True).run()
    for n in range(1, 30):
        RmsNorm(client, (1, n)).run(reference=True)
    client.deny(daemon.faulty, note='"}\n')

    status, text = fetch(daemon, "/metrics?x=1")
    after = samples(text)
    assert (status, after.keys()) == (200, before.keys())
    assert after['ovd_calls_total{op="rms_norm",route="isolated"}'] == 1
    assert after['ovd_calls_total{op="rms_norm",route="reference"}'] == 30
    assert after['ovd_denials_by_reason_total{reason="launch_fault"}'] == 1
    assert after[f'ovd_executor_starts_total{{device="{client.welcome.devices[0].name}"}}'] == 2
    assert (after["ovd_requests_total"], after["ovd_fallbacks_total"]) == (31, 1)
    assert after["ovd_cache_bytes"] == sum(f.stat().st_size for f in daemon.state.glob("cache/*"))


@needs_promtool
def test_promtool_accepts_them(start_daemon):
    daemon = start_daemon(args=[*HTTP, "--devices", "0,1"])
    RmsNorm(daemon.connect(), (3, 64)).run(wait=True)
    promtool("check", "metrics", text=daemon.ovctl("metrics").stdout)
    promtool("check", "metrics", text=fetch(daemon, "/metrics")[1])


@needs_promtool
def test_the_alerts_fire_when_they_should():
    promtool("check", "rules", ROOT / "docs/guide/alerts.yaml")
    promtool("test", "rules", ROOT / "tests/scenario/alerts_test.yaml")


def test_the_alerts_and_the_manual_name_real_metrics(daemon):
    real = {name.partition("{")[0] for name in metrics(daemon)}
    assert set(re.findall(r"ovd_\w+", (ROOT / "docs/guide/alerts.yaml").read_text())) <= real
    assert set(re.findall(r"`(ovd_\w+)", (ROOT / "docs/reference/metrics.md").read_text())) == real


@both_backends
def test_health_is_progress(start_daemon):
    daemon = start_daemon(args=[*HTTP, "--stall-timeout", "300ms"])
    call = RmsNorm(daemon.connect(), (4, 64))
    call.run(reference=True)
    executor = daemon.child("ovd-executor").pid
    os.kill(executor, signal.SIGSTOP)
    assert fetch(daemon, "/healthz") == (200, "ok\n")

    request = call.send(reference=True)
    wait_until(lambda: fetch(daemon, "/healthz")[0] == 503, "the stall to show")
    assert "has finished none" in daemon.ovctl("health", status=1).stdout
    assert daemon.ovctl.json("status")["health"] == "degraded"
    device = call.client.welcome.devices[0].name
    assert metrics(daemon)[f'ovd_device_healthy{{device="{device}"}}'] == 0

    os.kill(executor, signal.SIGCONT)
    call.finish(request)
    assert daemon.ovctl.json("health") == {"healthy": True, "problems": []}


def test_a_frozen_daemon_is_not_healthy(daemon):
    daemon.freeze()
    assert daemon.ovctl("health", "--timeout", "200ms", status=None).returncode in (1, 3)


def test_nothing_listens_unless_asked(daemon):
    sockets = {os.readlink(entry.path) for entry in os.scandir(f"/proc/{daemon.pid}/fd")}
    with open(f"/proc/{daemon.pid}/net/tcp") as table:
        assert not sockets & {f"socket:[{line.split()[9]}]" for line in table}


def test_other_requests(start_daemon):
    daemon = start_daemon(args=HTTP)
    assert fetch(daemon, "/metrics", "HEAD") == (200, "")
    assert [fetch(daemon, path)[0] for path in ("/", "/metricsx")] == [404, 404]
    assert fetch(daemon, "/metrics", "DELETE")[0] == 405
    for request, status in ((b"GET /" + b"a" * 8187, b"431"), (b"\xff\n\n", b"405")):
        with socket.create_connection(("127.0.0.1", http_port(daemon)), 30) as visitor:
            visitor.sendall(request)
            assert visitor.recv(100).split()[1] == status


def test_silent_visitors_keep_nobody_out(start_daemon):
    daemon = start_daemon(args=HTTP)
    usual = daemon.descriptor_count()
    crowd = [socket.create_connection(("127.0.0.1", http_port(daemon)), 30) for _ in range(100)]
    try:
        assert fetch(daemon, "/healthz")[0] == 200
        assert daemon.descriptor_count() <= usual + 40
        assert crowd[0].recv(1) == b""
    finally:
        for visitor in crowd:
            visitor.close()


@pytest.mark.parametrize("address", ["9464", ":9464", "localhost:1", "127.0.0.1:65536", "[::1]"])
def test_a_bad_address(make_daemon, address):
    assert "as in 127.0.0.1:9464" in make_daemon(args=["--http", address]).refused(status=2)


def test_a_port_in_use(start_daemon, make_daemon):
    address = f"127.0.0.1:{http_port(start_daemon(args=HTTP))}"
    assert f"{address}: address already in use" in make_daemon(args=["--http", address]).refused()
