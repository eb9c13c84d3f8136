"""Runs chaos_crowd, and reads what it prints."""

import subprocess

from harness import BUILD, PATIENCE_S, wait_until

# How long past its deadline a call may return. On a GPU, ovd_dispatch's deadline does not cover the
# driver, which holds up a client while another process's context is made or torn down.
ALLOWANCE_S = {"host": 1, "cuda": 3}


class Crowd:
    """64 clients that call for as long as the `with` block lasts."""

    def __init__(self, daemon, kinds, seed):
        self.daemon = daemon
        self.arguments = [daemon.socket, seed, ALLOWANCE_S[daemon.backend] * 1000, *kinds]
        self.tally, self.failures = {}, []
        self.told = []  # a denial's id, and when the call that named it began and ended
        self.unread = ""

    def __enter__(self):
        # A file, since a pipe that filled up would stall the callers.
        path = self.daemon.folder / "crowd"
        with open(path, "w") as output:
            self.process = subprocess.Popen(
                [BUILD / "tests/chaos_crowd", *map(str, self.arguments)],
                env={**self.daemon.env, "OVD_TEST_BACKEND": self.daemon.backend},
                stdin=subprocess.PIPE,
                stdout=output,
            )
        self.output = open(path, errors="replace")
        try:
            wait_until(lambda: self.read() or self.tally, "the clients to connect")
        except BaseException as error:
            self.__exit__(error)
            raise
        return self

    def __exit__(self, failure, *_):
        try:
            self.process.stdin.close()
            if not failure:
                assert self.process.wait(3 * PATIENCE_S) == 0
                self.read()
        finally:
            self.process.kill()
            self.process.wait()
            self.output.close()

    def read(self):
        assert not self.process.poll(), f"the clients died with status {self.process.returncode}"
        *lines, self.unread = (self.unread + self.output.read()).split("\n")
        for line in lines:
            kind, *words = line.split()
            if kind == "tally":
                self.tally = {name: int(count) for name, count in (w.split("=") for w in words)}
            elif kind == "denial":
                self.told.append((words[0], int(words[1]), int(words[2])))
            else:
                self.failures.append(line)
