"""Starts a fork server from a job, and leaves the job no child, thread or signal handler."""

import contextlib
import multiprocessing.spawn
import os
import subprocess
import sys

from ovd._core import PACKAGE
from ovd.torch._guard.workers import channel, reaper
from ovd.torch._guard.workers.channel import Channel

_START_TIMEOUT_S = 10.0
_BOOTSTRAP = """\
import sys
descriptor, preloads, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from ovd.torch._guard.workers.server import main
main(int(descriptor), preloads == "True")
"""


class ServerProcess:
    """Raises OSError or subprocess.SubprocessError. The server ends when this is closed."""

    def __init__(self, preloads: bool) -> None:
        python = os.fsdecode(multiprocessing.spawn.get_executable() or "")
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            # These come first, to take any standard descriptors that the job has closed.
            their_lifeline, self._lifeline = os.pipe()
            theirs.callback(os.close, their_lifeline)
            ours.callback(os.close, self._lifeline)
            self._output = os.memfd_create("ovd-forkserver-output")
            ours.callback(os.close, self._output)
            self.channel, their_channel = Channel.pair()
            theirs.callback(their_channel.close)
            ours.callback(self.channel.close)

            # ovd-run may have given the job an ovd that is not on its path.
            arguments = map(str, (their_channel.fileno(), preloads, *sys.path, PACKAGE.parent))
            server = [python, *flags, "-u", "-c", _BOOTSTRAP, *arguments]
            # In a process group of their own, they get none of the terminal's signals.
            with subprocess.Popen(
                [python, "-S", "-P", reaper.__file__, *server],
                # Trials must run the kernels themselves, so ovd-run does not serve them.
                env={**os.environ, "OVD_RUN": ""},
                stdin=their_lifeline,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[their_channel.fileno()],
                process_group=0,
            ) as first:
                try:
                    first.wait(_START_TIMEOUT_S)
                except BaseException:
                    first.kill()
                    raise
            ours.pop_all()

    def last_line(self) -> str:
        """The last that the server printed."""
        start = max(os.fstat(self._output).st_size - 1024, 0)
        text = os.pread(self._output, 1024, start).decode(errors="replace")
        return text.strip().rpartition("\n")[2]

    def close(self) -> None:
        self.channel.close()
        channel.close_all([self._lifeline, self._output])
