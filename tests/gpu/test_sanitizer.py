"""
The shipped kernels under compute-sanitizer. The benchmark runs them, because it gives each tensor
an allocation of just its size, so that a step outside one is seen.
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

# Each way to cut a row: part of a warp, warps, a cluster and two passes, whole packs or not.
ROWS = ("m=70 n=3", "m=70 n=100", "m=70 n=128", "m=9 n=1025", "m=9 n=2880")
WIDE_ROWS = ("m=3 n=40000", "m=3 n=40001", "m=1 n=262144", "m=1 n=600001")
NORM_OPTIONS = {
    "rms_norm": ("align=2 residual=yes bias=f32 in_place=yes", "layout=sliced out_dtype=f32"),
    "rms_norm_backward": ("align=2 dresidual=yes dbias=f32", "layout=sliced dy_dtype=f32"),
}
# So many rows that the backward kernel's blocks reuse their stages and mailboxes.
MANY_ROWS = ("m=1700 n=1025", "m=400 n=5120", "m=100 n=40001")


def sanitize(tool, op, shapes):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    command += ["--target-processes", "application-only"]
    command += [BUILD / "tests/bench_kernels", "--once", op, *shapes]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(shape in done.stdout for shape in shapes)
    assert "declines" not in done.stdout


def sanitize_side_by_side(tool, op, batches):
    with ThreadPoolExecutor(len(FORMS)) as pool:
        list(pool.map(lambda shapes: sanitize(tool, op, shapes), batches))


def test_no_access_is_outside_a_tensor():
    pairs = list(itertools.product(("", "garbage "), LAYOUTS))
    batches = [[f"{groups}form={form} {keys}" for groups, keys in pairs] for form in FORMS]
    sanitize_side_by_side("memcheck", "grouped_gemm", batches)


def test_shared_memory_has_no_race():
    batches = [[f"form={form} {keys}"] for form in ("m", "k") for keys in LAYOUTS[:2]]
    sanitize_side_by_side("racecheck", "grouped_gemm", [*batches, [f"form=masked {LARGE}"]])


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("op", NORM_OPTIONS)
def test_norms_are_clean(op, tool):
    batches = [
        [f"{rows} {options}" for rows in ROWS + WIDE_ROWS] for options in ("", *NORM_OPTIONS[op])
    ]
    if op == "rms_norm_backward":
        batches += [[rows] for rows in MANY_ROWS]
    sanitize_side_by_side(tool, op, batches)
