"""Runs code in the environment that ovd is being installed into, which has the user's PyTorch."""

import subprocess
import sys

_HAS_TORCH = "import importlib.util; importlib.util.find_spec('torch').origin.strip()"


def run_with_torch(code: str, *arguments: str) -> subprocess.CompletedProcess[str] | None:
    """Returns None if there is no PyTorch."""
    # pip isolates a build by PYTHONPATH and PYTHONNOUSERSITE alone, which -E ignores.
    for options in (["-BP"], ["-BPE"]):
        python = [sys.executable, *options, "-c"]
        if subprocess.run([*python, _HAS_TORCH], capture_output=True).returncode == 0:
            command = [*python, code, *arguments]
            return subprocess.run(command, capture_output=True, text=True, errors="replace")
    return None
