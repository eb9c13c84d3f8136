"""Runs the real ovctl."""

import json
import subprocess

from harness import BUILD


class Ovctl:
    """ovctl("deny", "list") gives the finished process, and ovctl.json(...) its parsed output."""

    def __init__(self, env, cwd, programs=BUILD / "bin"):
        self.env, self.cwd, self.programs = env, cwd, programs

    def __call__(self, *args, status=0, timeout=120):
        """Checks the exit status, unless `status` is None."""
        done = subprocess.run(
            [self.programs / "ovctl", *map(str, args)],
            env=self.env,
            cwd=self.cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert status in (None, done.returncode), (
            f"ovctl {args} exited {done.returncode}:\n{done.stdout}{done.stderr}"
        )
        return done

    def json(self, *args, **options):
        return json.loads(self("--json", *args, **options).stdout)
