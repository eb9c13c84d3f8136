"""The pod at work: an ordinary user, a read-only root, and the DaemonSet's own arguments."""

import contextlib
import errno
import shutil
import sys
from pathlib import Path

import pytest
from pod import Pod, manifests
from system import build_deb, need, run, throwaway_system

from harness import FAULTY, wait_until
from harness.leases import Holder
from harness.overrides import flat_copy
from harness.rms_norm import RmsNorm
from harness.users import NOBODY, acting_as
from harness.wire import Client

RUN = ("run", "rms_norm", "m=8", "n=4096", "--wait", "--check")
GET = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
connection.request("GET", sys.argv[2])
print(connection.getresponse().status)
"""


@pytest.fixture
def pod(tmp_path, tmp_path_factory):
    need("ip", "setpriv", "tini")
    with throwaway_system(tmp_path) as image:
        image.install(build_deb(tmp_path_factory))
        image.run("ip", "link", "set", "lo", "up")
        with contextlib.closing(Pod(image)) as pod:
            yield pod


def test_it_compiles_and_serves_with_no_rights(pod):
    assert pod.start().ovctl.json(*RUN)["served_by"] == "rms_norm.host"
    assert pod.ovctl.json("status")["counters"]["compiles"] > 0
    assert not list((pod.folder / "tmp").iterdir())

    (daemon,) = [Path(f"/proc/{each.pid}") for each in pod.processes() if each.name == "ovd"]
    status = dict(line.split(":\t") for line in (daemon / "status").read_text().splitlines())
    assert (status["Uid"].split(), int(status["CapBnd"], 16)) == (["10001"] * 4, 0)
    for folder in ("usr", "var/tmp", "run", "etc/ovd"):
        with pytest.raises(OSError, match=rf"Errno {errno.EROFS}\b"):
            (daemon / "root" / folder / "written").touch()


def test_its_probes_and_its_metrics_answer(pod):
    (container,) = pod.start().spec["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    probes = [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]
    annotations = manifests()["DaemonSet"]["spec"]["template"]["metadata"]["annotations"]
    wanted = {(ports[probe["port"]], probe["path"]) for probe in probes}
    for port, path in {*wanted, (annotations["prometheus.io/port"], "/metrics")}:
        assert run(*pod.image.enter, sys.executable, "-c", GET, port, path).stdout == "200\n"


def test_only_its_group_connects_and_leases_outlive_the_pod(pod):
    pod.start()
    with acting_as(NOBODY, NOBODY), pytest.raises(PermissionError):
        Client(pod.socket)
    with acting_as(NOBODY, pod.spec["securityContext"]["runAsGroup"]):
        client = Client(pod.socket)
    with client:
        assert RmsNorm(client, (8, 4096)).run(wait=True).served_by == "rms_norm.host"
        holder = Holder(client)
        pod.stop()
        generation = holder.generation
        pod.start()
        assert holder.generation != generation


def test_an_edit_to_the_config_map_takes_effect(pod):
    pod.start().apply_policy(use="reference")
    wait_until(lambda: pod.ovctl.json(*RUN)["reason"] == "policy", "the new policy")


def test_a_killed_compile_leaves_no_zombie(pod):
    flat_copy(FAULTY / "hog.host", pod.image / "opt/hog.host")
    pod.image.run("chmod", "-R", "a+rX", "/opt/hog.host")
    pod.apply_policy(use="hog.host", compile_memory="200MiB")
    pod.start("--overrides", "/opt/hog.host")
    assert pod.ovctl.json(*RUN, "dtype=f32")["reason"] == "compile_memory"
    wait_until(lambda: not [each for each in pod.processes() if each.name[:2] == "cc"], "reaping")


def test_a_baked_state_serves_another_user_with_no_compile_or_trial(pod, start_daemon):
    warm = start_daemon(allow_slower=True)
    assert warm.ovctl.json(*RUN)["served_by"] == "rms_norm.host"
    denial = warm.ovctl.json("deny", "add", "rms_norm.host", "n=7")
    warm.stop()
    shutil.copytree(warm.state, pod.image / "usr/share/ovd/state")
    pod.image.run("chmod", "-R", "a+rX", "/usr/share/ovd/state")

    assert pod.start().ovctl.json(*RUN)["served_by"] == "rms_norm.host"
    counters = pod.ovctl.json("status")["counters"]
    assert (counters["compiles"], counters["trials"]) == (0, 0)
    assert [each["id"] for each in pod.ovctl.json("deny", "list")] == [denial["id"]]
