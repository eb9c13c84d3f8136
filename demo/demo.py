"""Shows kernels serving, bad ones being caught, and their denials outliving a restart."""

import contextlib
import json
import os
import shlex
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = Path(os.environ.get("OVD_BUILD") or ROOT / "build").resolve() / "bin"
START_TIMEOUT_S = 60
SPIN_SHAPE = "m=3 n=256 dtype=f32 weight=none"

# An override is a candidate only on its own back end, so one policy serves both.
POLICY = """\
version: 1
defaults:
  use: [rms_norm.cuda, rms_norm.host]
rules:
  - name: try-unroll
    match: {op: rms_norm, dtype: f32, n: {min: 32768}}
    use: [unroll.cuda, unroll.host]
    compile_timeout: 3s
  - name: try-wrong-row
    match: {op: rms_norm, dtype: f32, m: {min: 32768}}
    use: [wrong_row.cuda, wrong_row.host]
  - name: try-spin
    match: {op: rms_norm, dtype: f32}
    use: [spin.cuda, spin.host]
    launch_timeout: 1s
    allow_slower: true
  - name: guarded
    match: {op: demo.swiglu}
    use: auto
    allow_slower: true
"""


class DemoError(Exception):
    """A step did not end as it should have."""


def say(text: str) -> None:
    print(f"\n# {text}", flush=True)


def show(shown: str, command: list[str], *expected: str) -> str:
    """Shows a command and its output, which must hold each of the expected phrases."""
    print(f"$ {shown}", flush=True)
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout, end="", flush=True)
    if done.returncode:
        raise DemoError(f"`{shown}` exited {done.returncode}")
    words = " ".join(done.stdout.split())
    for phrase in expected:
        if phrase not in words:
            raise DemoError(f"expected '{phrase}' in the output above")
    return words


def ovctl(command: str, *expected: str) -> str:
    return show(f"ovctl {command}", [str(PROGRAMS / "ovctl"), *shlex.split(command)], *expected)


def run_guarded_job(backend: str) -> None:
    device = "cuda" if backend == "cuda" else "cpu"
    command = [sys.executable, str(ROOT / "demo/guarded_job.py"), device]
    expected = ("n=1024: demo.swiglu answered", "n=1000: the reference answered (wrong_result)")
    show(f"python demo/guarded_job.py {device}", command, *expected)


def run(keys: str, served_by: str, *expected: str) -> None:
    ovctl(f"run rms_norm {keys} --check", f"served by {served_by}", "check passed", *expected)


def save_outlier(path: Path, m: int, n: int) -> None:
    """A safetensors file, whose x begins with the value that sets off the spin override."""
    x = struct.pack(f"<{m * n}f", 1e6, *(i % 7 - 3 for i in range(1, m * n)))
    header = json.dumps({"x": {"dtype": "F32", "shape": [m, n], "data_offsets": [0, len(x)]}})
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode() + x)


@contextlib.contextmanager
def daemon(folder: Path) -> Iterator[None]:
    command = [str(PROGRAMS / "ovd"), "--state", str(folder / "state")]
    command += ["--policy", str(folder / "policy.yaml")]
    for name in ("unroll", "wrong_row", "spin"):
        for backend in ("cuda", "host"):
            command += ["--overrides", str(ROOT / f"tests/faulty/{name}.{backend}")]
    with open(folder / "log", "a") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not (folder / "ovd.sock").exists():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise DemoError("ovd did not start")
                time.sleep(0.02)
            yield
        finally:
            process.terminate()
    if process.returncode:
        raise DemoError(f"ovd exited {process.returncode}")


def tell_story(folder: Path) -> None:
    say("A private daemon starts, with three bad overrides installed and this policy:")
    print(POLICY, end="")
    (folder / "policy.yaml").write_text(POLICY)
    with daemon(folder):
        say("It uses a GPU if it finds one.")
        backend = "cuda" if "back end cuda" in ovctl("status") else "host"

        say("Every op has a plain reference kernel, which is built ahead of time.")
        run("m=1024 n=4096 dtype=bf16 --reference", "reference")
        say("It answers a new shape at once, while the override is compiled and put on trial.")
        run("m=1024 n=4096 dtype=bf16", "reference", "pending")
        say("Once it has passed, the override serves.")
        run("m=1024 n=4096 dtype=bf16 --wait", f"rms_norm.{backend}")

        say(f"unroll.{backend} needs a minute or more to compile at this n. It gets 3 s.")
        run("m=8 n=32768 dtype=f32 --wait", "reference", "compile_timeout")

        say(f"wrong_row.{backend} gets one row in 32768 wrong. Its trial finds that row.")
        run("m=32768 n=64 dtype=f32 --wait", "reference", "wrong_result")

        say(f"spin.{backend} is right on any generated input, so it passes its trial.")
        run(f"{SPIN_SHAPE} --wait", f"spin.{backend}")
        say("On this file it spins and writes garbage, until its executor is killed.")
        save_outlier(folder / "x.safetensors", 3, 256)
        run("--in x.safetensors --out y.safetensors", "reference", "launch_timeout")

        say("Any kernel that Python can call can be guarded. This one forgets its last tile.")
        run_guarded_job(backend)

    say("The daemon stops, and a new one starts. It knows of all four failures.")
    with daemon(folder):
        ovctl("deny list", "compile_timeout", "wrong_result", "launch_timeout", "demo.swiglu")
        say("So the shape that hung goes straight to the reference.")
        ovctl(f"explain rms_norm {SPIN_SHAPE}", "denied", "launch_timeout")
        run(SPIN_SHAPE, "reference", "launch_timeout")
    say("Every answer was checked against float64, and every one was right.")


def main() -> int:
    # Not $TMPDIR, which can be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="ovd-demo-", dir="/tmp") as name:
        folder = Path(name)
        os.environ["OVD_SOCKET"] = str(folder / "ovd.sock")
        os.environ["PYTHONPATH"] = str(PROGRAMS.parent / "python")
        os.environ.setdefault("OVD_CACHE", str(PROGRAMS.parent / "tests/cache"))
        (folder / "log").touch()
        try:
            with contextlib.chdir(folder):
                tell_story(folder)
        except (DemoError, OSError) as error:
            log = (folder / "log").read_text()
            print(f"demo: {error}\nThe daemon's log:\n{log}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
