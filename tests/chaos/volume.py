"""A small disk for a daemon's state, which outlasts the daemon's restarts."""

import errno
import os
import subprocess
from pathlib import Path

MOUNT = 'mount -t tmpfs -o size=32m,mode=700 none "$0" && echo mounted && exec cat'


class Volume:
    """
    A tmpfs in a mount namespace that an idle process holds. If refused, `path` is None. The state
    folder is inside it, so that it can be removed. `state` is the test's way to that folder.
    """

    def __init__(self, daemon):
        mount_point = daemon.folder / "volume"
        mount_point.mkdir()
        self.state = daemon.state = mount_point / "state"
        self.path = None
        self.holder = subprocess.Popen(
            [
                "sh",
                "-c",
                'exec unshare --map-root-user --mount sh -c "$0" "$1"',
                MOUNT,
                mount_point,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        target = f"--target={self.holder.pid}"
        enter = ["nsenter", target, "--user", "--mount", "--preserve-credentials"]
        if self.holder.stdout.readline() and not subprocess.run([*enter, "true"]).returncode:
            daemon.wrapper = enter
            self.path = Path(f"/proc/{self.holder.pid}/root{mount_point}")
            self.state = self.path / "state"

    def close(self):
        self.holder.communicate()

    @property
    def is_full(self):
        return (self.path / "filler").exists()

    def fill(self):
        with open(self.path / "filler", "ab", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def give_back(self, size):
        os.truncate(self.path / "filler", (self.path / "filler").stat().st_size - size)

    def free(self):
        (self.path / "filler").unlink(missing_ok=True)
