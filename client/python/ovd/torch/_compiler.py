"""
Runs the C++ compiler on the shim. It imports only the standard library, since it is also the
program that compiles in the background: `_compiler.py JOB`, with the job in JSON.
"""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

TIMEOUT_S = 600
_MESSAGE_CHARACTERS = 2000


class Job(NamedTuple):
    compiler: list[str]
    flags: list[str]
    link_flags: list[str]
    sources: list[str]  # by name, on the include path
    unit_count: int
    output: str


def _run_together(commands: list[list[str]], folder: Path) -> None:
    """The compilers' own temporary files go to `folder` too, so that they are removed with it."""
    deadline = time.monotonic() + TIMEOUT_S
    with contextlib.ExitStack() as stack:
        running = []
        for command in commands:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace", dir=folder))
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "TMPDIR": str(folder)},
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            running.append((command, process, log))
        for command, process, log in running:
            if process.wait(deadline - time.monotonic()):
                log.seek(0)
                said = log.read()[-_MESSAGE_CHARACTERS:]
                raise subprocess.SubprocessError(f"{command[0]} failed:\n{said}")


def _write_units(sources: list[str], count: int, folder: Path) -> list[str]:
    """
    Parsing PyTorch's headers takes most of the time, so there is one unit for each core, and not
    for each source. Sources with like names include like headers, and so are kept together.
    """
    units = []
    for i in range(count):
        names = sources[i * len(sources) // count : (i + 1) * len(sources) // count]
        unit = folder / f"{i}-of-{count}.cpp"
        unit.write_text("".join(f"#include <{name}>\n" for name in names))
        units.append(str(unit))
    return units


def _compile_in(folder: Path, job: Job) -> Path:
    compiler, result = [*job.compiler, *job.flags], folder / "shim"
    inputs = _write_units(job.sources, 1, folder)
    if job.unit_count > 1:
        units = _write_units(job.sources, job.unit_count, folder)
        # If memory runs out, one unit may still fit. Any other error comes again from it.
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            _run_together([[*compiler, "-c", unit, "-o", f"{unit}.o"] for unit in units], folder)
            inputs = [f"{unit}.o" for unit in units]
    _run_together([[*compiler, *inputs, "-o", str(result), *job.link_flags]], folder)
    return result


def run(job: Job) -> None:
    """Only one process at a time may run a job. Raises OSError or subprocess.SubprocessError."""
    drafts = Path(job.output).with_suffix(".drafts")
    drafts.mkdir(exist_ok=True)
    try:
        # A folder of its own, as the compiler of a process that was killed may still be writing.
        _compile_in(Path(tempfile.mkdtemp(dir=drafts)), job).replace(job.output)
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


def _main() -> None:
    """Standard output is the lock file, which is locked. A failure's message is left in it."""
    # The job's choices are inherited. With SIGCHLD ignored, no compiler would seem to fail.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Where memory is short, the job comes first.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        run(Job(*json.loads(sys.argv[1])))
    except (OSError, subprocess.SubprocessError) as error:
        os.write(1, str(error).encode(errors="replace"))
    finally:
        # Closing would not do, if a thread of the job forked while it had the file open.
        fcntl.flock(1, fcntl.LOCK_UN)


if __name__ == "__main__":
    _main()
