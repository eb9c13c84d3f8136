"""Compiles a copy of an override apart from ovd, to see whether a mutation changed its code."""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT

TIMEOUT_S = 20
NVRTC = Path(__file__).with_name("nvrtc.py")


def code_of(source: Path, defines: list[str], arch: str) -> bytes | None:
    """An object file for C, and PTX for CUDA. None if it does not compile in time."""
    flags = ["-I.", f"-I{ROOT}/kernels/include", *(f"-D{define}" for define in defines)]
    with tempfile.NamedTemporaryFile() as output:
        if source.suffix == ".cu":
            virtual = arch.replace("sm", "compute") + "a" * (arch == "sm_90")
            command = [sys.executable, "-IS", NVRTC, source.name, "-std=c++17", f"-arch={virtual}"]
        else:
            command = ["cc", "-std=gnu11", "-O2", "-w", "-c", source.name, "-o", output.name]
        try:
            done = subprocess.run(
                [*command, *flags], cwd=source.parent, capture_output=True, timeout=TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            return None
        return None if done.returncode else done.stdout or Path(output.name).read_bytes()
