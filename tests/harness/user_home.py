"""A user with an empty home folder and no daemon, for whom ovd-run may start one."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from harness import BUILD, PATIENCE_S, processes, wait_until
from harness.daemon import private_environment
from harness.ovctl import Ovctl


class UserHome:
    def __init__(self, programs=BUILD / "bin"):
        # Not pytest's tmp_path, which can be too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="ovd-test-", dir="/tmp"))
        self.ovd_run = programs / "ovd-run"
        self.env = private_environment(self.folder)
        del self.env["OVD_SOCKET"]
        self.socket = self.folder / "xdg-runtime/ovd/ovd.sock"
        self.state = self.folder / "xdg-state/ovd"
        self.ovctl = Ovctl(self.env, self.folder, programs)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def write_policy(self, defaults):
        self.write("xdg-config/ovd/policy.yaml", f"version: 1\ndefaults: {{{defaults}}}\n")

    def spawn(self, *command, env=None, **options):
        """A value of None in `env` removes the variable."""
        merged = {**self.env, **(env or {})}
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        return subprocess.Popen(
            list(map(str, command)),
            env={name: str(value) for name, value in merged.items() if value is not None},
            cwd=self.folder,
            text=True,
            **streams | options,
        )

    def run(self, *command, status=0, **options):
        with self.spawn(*command, **options) as process:
            try:
                out, err = process.communicate(timeout=10 * PATIENCE_S)
            finally:
                process.kill()
        assert process.returncode == status, err
        return subprocess.CompletedProcess(command, status, out, err)

    def served(self, *command, **options):
        return self.run(self.ovd_run, *command, **options)

    def daemons(self):
        """The test's process adopts orphans, so each daemon that was started is its child."""
        home = f"HOME={self.folder}".encode()
        return [
            each
            for each in processes.everything()
            if (each.name, each.parent) == ("ovd", os.getpid())
            and each.state != "Z"
            and home in Path(f"/proc/{each.pid}/environ").read_bytes().split(b"\0")
        ]

    def stop_daemons(self):
        for daemon in self.daemons():
            os.kill(daemon.pid, signal.SIGTERM)
            wait_until(lambda pid=daemon.pid: os.waitpid(pid, os.WNOHANG)[0], "the daemon to stop")

    def close(self):
        self.stop_daemons()
        for log in self.folder.glob("*/ovd/ovd.sock.log"):
            print(log.read_text())
        shutil.rmtree(self.folder)
