"""
grouped_gemm's kernels under compute-sanitizer. The benchmark runs them, because it gives each
tensor an allocation of just its size, so that a step outside one is seen.
"""

import itertools
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import BUILD
from harness.grouped_gemm import FORMS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer"),
]

SMALL = "groups=9 m=141 n=139 k=131"
LARGE = "groups=40 m=141 n=1035 k=131"
LAYOUTS = (
    f"{SMALL} b_layout=column",
    f"{SMALL} align=2 out_align=2 dtype=f16",
    f"{LARGE} a_layout=column out_layout=column",
    "groups=40 m=1035 n=1040 k=75 accumulate=yes",
)


def sanitize(tool, shapes):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    command += ["--target-processes", "application-only"]
    command += [BUILD / "tests/bench_kernels", "--once", "grouped_gemm", *shapes]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(shape in done.stdout for shape in shapes)
    assert "declines" not in done.stdout


def sanitize_side_by_side(tool, batches):
    with ThreadPoolExecutor(len(FORMS)) as pool:
        list(pool.map(sanitize, itertools.repeat(tool), batches))


def test_no_access_is_outside_a_tensor():
    pairs = list(itertools.product(("", "garbage "), LAYOUTS))
    batches = [[f"{groups}form={form} {keys}" for groups, keys in pairs] for form in FORMS]
    sanitize_side_by_side("memcheck", batches)


def test_shared_memory_has_no_race():
    batches = [[f"form={form} {keys}"] for form in ("m", "k") for keys in LAYOUTS[:2]]
    sanitize_side_by_side("racecheck", [*batches, [f"form=masked {LARGE}"]])
