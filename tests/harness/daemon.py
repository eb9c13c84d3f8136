"""Runs the real ovd, in a folder of its own."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import ClassVar

from harness import BUILD, FAULTY, PATIENCE_S, processes, wait_until
from harness.ovctl import Ovctl
from harness.overrides import flat_copy
from harness.wire import Client


def private_environment(folder):
    """Points every default path into `folder`."""
    return {
        **os.environ,
        "HOME": str(folder),
        "OVD_SOCKET": str(folder / "ovd.sock"),
        "XDG_CONFIG_HOME": str(folder / "xdg-config"),
        "XDG_RUNTIME_DIR": str(folder / "xdg-runtime"),
        "XDG_STATE_HOME": str(folder / "xdg-state"),
    }


class Daemon:
    """
    `policy` is YAML text or a dict; with None the shipped policy applies. `faulty` names an
    override in tests/faulty, without its back end, makes it the only candidate and lets it be slow.
    It also turns audits off, so that the fault reaches the caller's own buffers. `settings` are
    keys of the policy's defaults, or `rules`. `programs` is the folder with ovd and ovctl.
    Attributes may be changed before each start.
    """

    running_pids: ClassVar[set[int]] = set()

    def __init__(
        self,
        backend="host",
        *,
        policy=None,
        faulty=None,
        args=(),
        env=None,
        programs=BUILD / "bin",
        **settings,
    ):
        # Not pytest's tmp_path, which can be too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="ovd-test-", dir="/tmp"))
        self.backend, self.args, self.programs = backend, list(args), programs
        self.socket = self.folder / "ovd.sock"
        self.state = self.folder / "state"
        self.policy = None
        self.overrides = []
        self.wrapper = []
        self.env = {**private_environment(self.folder), **(env or {})}
        self.ovctl = Ovctl(self.env, self.folder, programs)
        self.process = None
        self.clients = []
        self.shipped = f"rms_norm.{backend}"
        if faulty:
            self.faulty = f"{faulty}.{backend}"
            self.overrides.append(FAULTY / self.faulty)
            settings = {"use": [self.faulty], "allow_slower": True, "audit": "0%", **settings}
        self.settings = settings
        if policy is not None:
            self.write_policy(policy)
        elif settings:
            self._write_settings()

    @property
    def pid(self):
        return self.process.pid

    def write_policy(self, policy):
        """Saves it as editors do, by renaming a new file over the old."""
        self.policy = self.policy or self.folder / "policy.yaml"
        draft = self.policy.with_suffix(".new")
        draft.write_text(
            policy if isinstance(policy, str) else json.dumps({"version": 1, **policy})
        )
        draft.replace(self.policy)

    def _write_settings(self):
        defaults = dict(self.settings)
        rules = {"rules": defaults.pop("rules")} if "rules" in defaults else {}
        self.write_policy({"defaults": defaults, **rules} if defaults else rules)

    def change(self, **settings):
        """Edits the policy of a daemon that was given settings, and has it take effect."""
        self.settings |= settings
        self._write_settings()
        with Client(self.socket) as client:
            assert not client.call(reload_policy={}).error

    def copy_faulty(self):
        """Installs a copy of the faulty override in its place, and gives that folder to edit."""
        self.overrides = [flat_copy(FAULTY / self.faulty, self.folder / "copy")]
        return self.overrides[0]

    def command(self):
        flags = [
            ("--socket", self.socket),
            ("--state", self.state),
            ("--backend", self.backend),
            # Whatever the CPU count, so that tasks go both by the socket and through shared memory.
            ("--busy-poll", "on"),
            ("--policy", self.policy),
            *(("--overrides", folder) for folder in self.overrides),
        ]
        words = [word for flag in flags if flag[1] for word in flag]
        return [str(word) for word in (*self.wrapper, self.programs / "ovd", *words, *self.args)]

    def log(self):
        path = self.folder / "log"
        return path.read_text(errors="replace") if path.exists() else ""

    def spawn(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                self.command(),
                env=self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.running_pids.add(self.pid)

    def _answers(self):
        assert self.process.poll() is None, f"ovd exited {self.process.returncode}:\n{self.log()}"
        try:
            Client(self.socket or self.env["OVD_SOCKET"]).close()
        except (FileNotFoundError, ConnectionRefusedError):
            return False
        return True

    def start(self):
        self.spawn()
        wait_until(self._answers, "the daemon to start")
        return self

    def refused(self, status=1):
        """Starts a daemon that must exit at once with `status`. Returns what it printed."""
        known = len(self.log())
        self.spawn()
        assert self.wait() == status, self.log()
        return self.log()[known:]

    def connect(self, **options):
        self.clients.append(Client(self.socket, **options))
        return self.clients[-1]

    def children(self, name=None):
        """Descendants that are alive, by their name in ps."""
        found = processes.descendants(self.pid)
        return [child for child in found if name in (None, child.name) and child.state != "Z"]

    def child(self, name):
        return wait_until(lambda: self.children(name), f"a child named {name}")[0]

    def descriptor_count(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def _is_frozen(self):
        process = processes.find(self.pid)
        return process is not None and process.state == "T"

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        wait_until(self._is_frozen, "the daemon to stop")

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def wait(self):
        """Waits for the daemon to exit, checks that nothing outlives it, and gives its status."""
        try:
            status = self.process.wait(PATIENCE_S)
        finally:
            self.process.kill()
            self.process.wait()
            self.running_pids.discard(self.pid)
            self.process = None
        try:
            # Less than a faulty kernel takes to end by itself.
            wait_until(lambda: not processes.orphans(self.running_pids), "children to die", 3)
        except AssertionError:
            survivors = processes.orphans(self.running_pids)
            for survivor in survivors:
                os.kill(survivor.pid, signal.SIGKILL)
            raise AssertionError(f"these outlived the daemon: {survivors}") from None
        return status

    def stop(self, how=signal.SIGTERM):
        frozen = self._is_frozen()
        self.process.send_signal(how)
        # LeakSanitizer stops an exiting process's threads, and hangs if a SIGCONT undoes that.
        if frozen:
            self.thaw()
        assert self.wait() == 0, "the daemon did not exit cleanly"

    def kill(self):
        self.process.kill()
        assert self.wait() == -signal.SIGKILL, "the daemon had already died"

    def restart(self):
        self.stop()
        return self.start()

    def close(self):
        """pytest shows the log that this prints only if the test has failed."""
        try:
            if self.process:
                self.stop()
        finally:
            for client in self.clients:
                client.close()
            print(f"---- {' '.join(self.command())}\n{self.log()}")
            shutil.rmtree(self.folder)
