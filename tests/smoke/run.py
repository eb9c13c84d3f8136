"""Runs tests/torch/test_smoke.py. Where that would only be skipped, this fails and says why."""

import sys
from pathlib import Path

import pytest


class Smoke:
    def pytest_sessionstart(self):
        # It can be imported only once pytest has read its settings.
        from harness import built_with_cuda, cuda

        if not cuda.has_gpu():
            pytest.exit("there is no NVIDIA GPU here", returncode=1)
        if not built_with_cuda():
            pytest.exit("ovd was built without the CUDA toolkit", returncode=1)

    def pytest_terminal_summary(self, terminalreporter):
        """Prints the measured speeds, which pytest would show only after a failure."""
        for report in terminalreporter.getreports("passed"):
            for line in report.capstdout.splitlines():
                if line.startswith("speed: "):
                    terminalreporter.line(line)


tests = Path(__file__).parents[1] / "torch/test_smoke.py"
sys.exit(pytest.main([str(tests), "-v", *sys.argv[1:]], [Smoke()]))
