"""
The first calls of the classes that each op's mutants are tried on, as keywords of its client in
tests/harness. Each list starts with those that reach the most code. It ends with calls that some
planners decline, which a mutant of the planner may accept.
"""

from typing import Any

Case = dict[str, Any]

# `gap` is the elements between rows, `shift` moves each tensor off its alignment, and `step` is the
# stride within a row.
EVERY_OPTION = {"bias": "f32", "residual": True, "weight_offset": 1, "round_before_weight": True}
RMS_NORM: list[Case] = [
    {"m": 27, "n": 2120, "dtype": "bf16", "weight": "f32", "gap": 8, **EVERY_OPTION},
    {"m": 100, "n": 72, "dtype": "f32"},
    {"m": 27, "n": 1003, "dtype": "f16", "out_dtype": "f32", "shift": 1},
    {"m": 13, "n": 520, "dtype": "f16", "weight": None, "residual": True, "in_place": "yes"},
    {"m": 13, "n": 40, "dtype": "bf16", "rstd": False, "step": 2},
]
# Rows for a cluster, and for two passes.
LONG_ROWS: list[Case] = [
    {"m": 7, "n": 40_008, "dtype": "bf16"},
    {"m": 3, "n": 270_004, "dtype": "f32"},
]

EVERY_OPERAND = {"dresidual": "same", "dweight": "f32", "dbias": "f32", "weight_offset": 1}
RMS_NORM_BACKWARD: list[Case] = [
    {"m": 200, "n": 520, "dtype": "bf16", "weight": "f32", "gap": 8, **EVERY_OPERAND},
    {"m": 400, "n": 72, "dtype": "f32"},
    {"m": 27, "n": 2123, "dtype": "f16", "dy": "f32", "dbias": "same", "shift": 1},
    {"m": 27, "n": 4104, "dtype": "bf16", "weight": None, "dweight": None},
    {"m": 13, "n": 40, "dtype": "bf16", "dx": None, "step": 2},
]

PRENORM_GEMM: list[Case] = [
    {"m": 100, "n": 21, "k": 1064, "gap": 8},
    {"m": 13, "n": 8, "k": 4104},
    {"m": 700, "n": 43, "k": 72},
    {"m": 13, "n": 5, "k": 44},
    {"m": 13, "n": 5, "k": 48, "shift": 1},
]

LINEAR, TURNED = ("row", "column", "row"), ("column", "row", "row")
GROUPED_GEMM: list[Case] = [
    {"form": "m", "groups": 6, "m": 200, "n": 72, "k": 107, "layouts": LINEAR},
    {"form": "k", "groups": 6, "m": 70, "n": 136, "k": 100, "accumulate": True, "layouts": TURNED},
    {"form": "masked", "groups": 6, "m": 100, "n": 67, "k": 40, "dtype": "f16"},
    {"form": "n", "groups": 6, "m": 67, "n": 100, "k": 40, "out_dtype": "f32"},
    {"form": "batched", "groups": 3, "m": 27, "n": 67, "k": 43, "aligned": False},
]
FP8 = {"dtype": "e4m3", "layouts": LINEAR}
TUNED_GROUPED_GEMM: list[Case] = [
    {"form": "m", "groups": 6, "m": 800, "n": 264, "k": 619, "layouts": LINEAR},
    {"form": "m", "groups": 40, "m": 800, "n": 264, "k": 400, "scaling": "block", **FP8},
    GROUPED_GEMM[1],
    {"form": "k", "groups": 6, "m": 70, "n": 136, "k": 400, "scaling": "row", **FP8},
    *GROUPED_GEMM[2:],
    # Large enough for a work counter, on the few multiprocessors that planners are told of.
    {"form": "m", "groups": 6, "m": 1600, "n": 640, "k": 640},
]
