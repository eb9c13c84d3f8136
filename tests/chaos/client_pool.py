"""Runs chaos_clients, and reads what it prints."""

import subprocess
from typing import NamedTuple

from harness import BUILD, PATIENCE_S, wait_until

# How long past its deadline a call may return. On a GPU, ovd_dispatch's deadline does not cover the
# driver, which holds up a client while another process's context is made or torn down.
ALLOWANCE_S = {"host": 1, "cuda": 3}


class Call(NamedTuple):
    """One that was answered or declined. Its times are CLOCK_MONOTONIC in nanoseconds."""

    function: str
    served_by: str
    reason: str
    denial: str
    keys: dict
    began: int
    ended: int

    @classmethod
    def parse(cls, text):
        *outcome, m, n, dtype, in_place, began, ended = text.split(",")
        keys = {"m": int(m), "n": int(n), "dtype": dtype, "in_place": in_place}
        return cls(*outcome, keys, int(began), int(ended))


class ClientPool:
    """64 clients that call for as long as the `with` block lasts."""

    def __init__(self, daemon, kinds, seed):
        self.daemon = daemon
        self.arguments = [daemon.socket, seed, ALLOWANCE_S[daemon.backend] * 1000, *kinds]
        self.tally, self.failures, self.calls = {}, [], []
        self.unread = ""

    def __enter__(self):
        # A file, since a pipe that filled up would stall the callers.
        path = self.daemon.folder / "clients.log"
        with open(path, "w") as output:
            self.process = subprocess.Popen(
                [BUILD / "tests/chaos_clients", *map(str, self.arguments)],
                # The GPU's driver has waits that go by the date, so the clients keep the true one.
                env={**self.daemon.env, "OVD_TEST_BACKEND": self.daemon.backend, "LD_PRELOAD": ""},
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
            elif kind == "call":
                self.calls.append(Call.parse(words[0]))
            else:
                self.failures.append(line)
