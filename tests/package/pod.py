"""Runs the DaemonSet's pod as a kubelet would, with namespaces in place of a container engine."""

import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from system import PATH, run

from harness import PATIENCE_S, ROOT, processes, wait_until
from harness.daemon import private_environment
from harness.ovctl import Ovctl

yaml = pytest.importorskip("yaml")

CONTAINER = ROOT / "packaging/container"


def manifests():
    documents = yaml.safe_load_all((CONTAINER / "daemonset.yaml").read_text())
    return {document["kind"]: document for document in documents}


def pod_spec():
    return manifests()["DaemonSet"]["spec"]["template"]["spec"]


def instruction(name):
    """The arguments of the Containerfile's only instruction of that name."""
    text = (CONTAINER / "Containerfile").read_text().replace("\\\n", "")
    (found,) = re.findall(rf"^{name} (.*)", text, re.MULTILINE)
    return found


def privileges(context):
    """The setpriv command for a security context."""
    assert context["capabilities"]["drop"] == ["ALL"]
    assert not context["allowPrivilegeEscalation"]
    kept = "".join(f",+{name.lower()}" for name in context["capabilities"].get("add", []))
    ids = [f"--reuid={context['runAsUser']}", f"--regid={context['runAsGroup']}", "--clear-groups"]
    return ["setpriv", *ids, "--no-new-privs", "--inh-caps=-all", f"--bounding-set=-all{kept}"]


class Pod:
    """`image` is a System with ovd installed. `ovctl` runs on the node, outside the pod."""

    def __init__(self, image):
        # Not pytest's tmp_path, which can be too long for a socket.
        self.node = tempfile.TemporaryDirectory(prefix="ovd-test-", dir="/tmp")
        self.folder = Path(self.node.name)
        self.folder.chmod(0o755)
        self.image, self.spec, self.process = image, pod_spec(), None
        for volume in self.spec["volumes"]:
            (self.folder / volume["name"]).mkdir()
            (self.folder / volume["name"]).chmod(0o777 if "emptyDir" in volume else 0o755)
        self.socket = self.folder / "socket/ovd.sock"
        env = private_environment(self.folder) | {"OVD_SOCKET": str(self.socket)}
        self.ovctl = Ovctl(env, self.folder)
        self.apply_policy()

    def apply_policy(self, **defaults):
        """Swaps a link to a new folder, as the kubelet does. No test hangs on a kernel's speed."""
        volume = self.folder / "policy"
        ((name, text),) = manifests()["ConfigMap"]["data"].items()
        policy = yaml.safe_load(text)
        policy["defaults"] |= {"allow_slower": True, **defaults}
        version = Path(tempfile.mkdtemp(prefix="..", dir=volume))
        (version / name).write_text(yaml.safe_dump(policy | {"rules": policy["rules"] or []}))
        run("chmod", "-R", "a+rX", version)
        (volume / "..data_tmp").symlink_to(version.name)
        (volume / "..data_tmp").replace(volume / "..data")
        if not (volume / name).is_symlink():
            (volume / name).symlink_to(f"..data/{name}")

    def _command(self, container, words):
        root, context = self.image.root, self.spec["securityContext"] | container["securityContext"]
        steps = [["mount", "-t", "proc", "none", f"{root}/proc"]]
        for mount in container["volumeMounts"]:
            target = f"{root}{mount['mountPath']}"
            options = "bind,ro" if mount.get("readOnly") else "bind"
            steps += [["mkdir", "-p", target]]
            steps += [["mount", "-o", options, str(self.folder / mount["name"]), target]]
        if context["readOnlyRootFilesystem"]:
            steps += [["mount", "-o", "remount,bind,ro", f"{root}{at}"] for at in ("", "/run")]
        env = [f"{item['name']}={item['value']}" for item in container.get("env", [])]
        env = ["env", "-i", f"PATH={PATH}", instruction("ENV"), *env]
        steps += [["exec", "chroot", str(root), *privileges(context), *env, *words]]
        unshare = ["unshare", "--mount", "--pid", "--kill-child"]
        return [*self.image.enter, *unshare, "sh", "-c", " && ".join(map(shlex.join, steps))]

    def start(self, *more):
        for container in self.spec["initContainers"]:
            run(*self._command(container, container["command"]))
        (container,) = self.spec["containers"]
        # The last --backend wins, and only the host's is on every machine.
        words = [*json.loads(instruction("ENTRYPOINT")), *container["args"], "--backend", "host"]
        self.process = subprocess.Popen(
            self._command(container, [*words, *more]), stdin=subprocess.DEVNULL
        )
        wait_until(self._answers, "the pod to start")
        return self

    def _answers(self):
        assert self.process.poll() is None, f"the pod exited {self.process.returncode}"
        return self.ovctl("status", status=None).returncode == 0

    def processes(self):
        """The first is the pod's process 1."""
        return processes.descendants(self.process.pid)

    def stop(self):
        try:
            os.kill(self.processes()[0].pid, signal.SIGTERM)
            assert self.process.wait(PATIENCE_S) == 0
        finally:
            self.process.kill()
            self.process.wait()
            self.process = None

    def close(self):
        with self.node:
            if self.process and self.process.poll() is None:
                self.stop()
