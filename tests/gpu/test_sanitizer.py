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
from harness.grouped_gemm import FORMS, HOPPER, PORTABLE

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
FP8 = "dtype=e4m3 groups=9 m=141 n=139 k=387"
FP8_LAYOUTS = (
    f"{FP8} b_layout=column",
    f"{FP8} align=1 scaling=row",
    "dtype=e4m3 groups=40 m=1035 n=1035 k=259 a_layout=column scaling=row",
)
# The layouts in which grouped_gemm.hopper takes each form, and has TMA store its output.
FOR_TMA = {"k": "a_layout=column", "n": "b_layout=column out_layout=column"}

# Each way to cut a row: part of a warp, warps, a cluster and two passes, whole packs or not.
ROWS = ("m=70 n=3", "m=70 n=100", "m=70 n=128", "m=9 n=1025", "m=9 n=2880")
WIDE_ROWS = ("m=3 n=40000", "m=3 n=40001", "m=1 n=262144", "m=1 n=600001")
NORM_OPTIONS = {
    "rms_norm": ("align=2 residual=yes bias=f32 in_place=yes", "layout=sliced out_dtype=f32"),
    "rms_norm_backward": ("align=2 dresidual=yes dbias=f32", "layout=sliced dy_dtype=f32"),
}
# So many rows that the backward kernel's blocks reuse their stages and mailboxes.
MANY_ROWS = ("m=1700 n=1025", "m=400 n=5120", "m=100 n=40001")


def sanitize(tool, override, shapes):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    command += ["--target-processes", "application-only"]
    command += [BUILD / "tests/bench_kernels", "--once", "--override", override]
    command += [override.partition(".")[0], *shapes]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(shape in done.stdout for shape in shapes)
    assert done.stdout.count(override) == len(shapes), done.stdout


def sanitize_side_by_side(tool, override, batches):
    with ThreadPoolExecutor(len(batches)) as pool:
        list(pool.map(lambda shapes: sanitize(tool, override, shapes), batches))


@pytest.mark.parametrize("layouts", [LAYOUTS, FP8_LAYOUTS], ids=["16-bit", "fp8"])
def test_portable_stays_within_its_tensors(layouts):
    pairs = list(itertools.product(("", "garbage "), layouts))
    batches = [[f"{groups}form={form} {keys}" for groups, keys in pairs] for form in FORMS]
    sanitize_side_by_side("memcheck", PORTABLE, batches)


def hopper_shapes(form):
    """TMA's store and its addition, the second with no cluster; then the store by elements."""
    yield f"form={form} groups=9 m=152 n=136 k=131 {FOR_TMA.get(form, '')}".strip()
    yield f"form={form} groups=9 m=120 n=104 k=200 accumulate=yes {FOR_TMA.get(form, '')}".strip()
    yield f"form={form} {LARGE} a_layout=column dtype=f16"


def hopper_fp8_shapes(form):
    """The same three ways to store, with each scaling that the form takes."""
    keys = f"dtype=e4m3 form={form} groups=9 b_layout=column"
    out = " out_layout=column" if form == "n" else ""
    yield f"{keys} m=152 n=136 k=387{out}"
    yield f"{keys} m=120 n=104 k=256 accumulate=yes{out}"
    yield f"{keys} m=141 n=139 k=387 scaling=row"


@pytest.mark.gpu(sm=90)
@pytest.mark.parametrize(
    ("shapes", "keys"),
    [(hopper_shapes, "dtype=bf16"), (hopper_fp8_shapes, "dtype=e4m3 b_layout=column")],
    ids=["16-bit", "fp8"],
)
def test_hopper_stays_within_its_tensors(shapes, keys):
    pairs = itertools.product(("", "garbage "), FORMS)
    # Form batched has no bounds to spoil.
    batches = [
        [groups + shape for shape in shapes(form)]
        for groups, form in pairs
        if not (groups and form == "batched")
    ]
    drawn = [f"form=m groups=9 m=5000 n=2056 k=2000 {keys}"]
    sanitize_side_by_side("memcheck", HOPPER, [*batches, drawn])


def test_portable_has_no_race_in_shared_memory():
    layouts = (*LAYOUTS[:2], f"{FP8} b_layout=column scaling=row")
    batches = [[f"form={form} {keys}"] for form in ("m", "k") for keys in layouts]
    sanitize_side_by_side("racecheck", PORTABLE, [*batches, [f"form=masked {LARGE}"]])


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("op", NORM_OPTIONS)
def test_norms_are_clean(op, tool):
    batches = [
        [f"{rows} {options}" for rows in ROWS + WIDE_ROWS] for options in ("", *NORM_OPTIONS[op])
    ]
    if op == "rms_norm_backward":
        batches += [[rows] for rows in MANY_ROWS]
    sanitize_side_by_side(tool, f"{op}.cuda", batches)


def test_prenorm_gemm_stays_within_its_tensors():
    batches = [
        ["m=1 n=1 k=8", "m=13 n=24 k=7176"],
        ["m=137 n=21 k=2056 layout=sliced", "m=129 n=24 k=8"],
        ["m=17025 n=24 k=72"],
        ["m=65 n=127 k=1000"],
    ]
    sanitize_side_by_side("memcheck", "prenorm_gemm.cuda", batches)
