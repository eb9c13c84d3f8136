"""Runs ovctl on a pseudo-terminal."""

import codecs
import contextlib
import os
import pty
import select
import subprocess
import termios

from harness import PATIENCE_S, wait_until


class Terminal:
    def __init__(self, ovctl, *args, lines=24, columns=200):
        self.near, self.far = pty.openpty()
        termios.tcsetwinsize(self.far, (lines, columns))
        self.shown = ""
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.process = subprocess.Popen(
            [ovctl.programs / "ovctl", *map(str, args)],
            env=ovctl.env,
            cwd=ovctl.cwd,
            stdin=self.far,
            stdout=self.far,
            stderr=self.far,
        )

    def read(self):
        """All that has been shown so far."""
        while select.select([self.near], [], [], 0)[0]:
            self.shown += self.decoder.decode(os.read(self.near, 1 << 16))
        return self.shown

    def wait_for(self, text):
        """Among what is shown from now on."""
        known = len(self.shown)
        wait_until(lambda: text in self.read()[known:], repr(text))

    def type(self, keys):
        os.write(self.near, keys.encode())

    def echoes(self):
        return bool(termios.tcgetattr(self.far)[3] & termios.ECHO)

    def finish(self):
        wait_until(lambda: (self.read(), self.process.poll())[1] is not None, "ovctl to end")
        self.read()
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        self.process.wait(PATIENCE_S)
        os.close(self.near)
        os.close(self.far)
