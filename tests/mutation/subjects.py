"""The overrides that are mutated, and writing copies of them."""

import functools
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness import ROOT
from harness.overrides import flat_copy
from mutation import cases, syntax, time_limit

PLANNER = "planner.c"
# With so few, a block takes several tiles or rows even of a small call.
MULTIPROCESSORS = 4

CUDA_PLANNER = f"""
#define ovd_make_plan make_own_plan
#include "{PLANNER}"
#undef ovd_make_plan

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{{
    struct ovd_target small = *target;

    small.multiprocessors = {MULTIPROCESSORS};
    make_own_plan(problem, &small, plan);
    for (unsigned i = 0; i < plan->launch_count && i < OVD_MAX_LAUNCHES; i++) {{
        if (plan->launches[i].grid[0] > {time_limit.MAX_BLOCKS})
            ovd_decline(plan, "so many blocks could outlast the time limit");
    }}
}}
"""


@dataclass(frozen=True, eq=False)
class Subject:
    name: str
    op: str
    backend: str
    folder: Path
    cases: list[cases.Case]

    @property
    def kernel(self) -> str:
        return "kernel.cu" if self.backend == "cuda" else "kernel.c"

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The kernel, the planner and what they include."""
        with tempfile.TemporaryDirectory() as folder:
            copy = flat_copy(self.folder, Path(folder))
            found = {path.name: path.read_text() for path in copy.iterdir()}
        used = syntax.included_by(found, self.kernel) | syntax.included_by(found, PLANNER)
        return {name: found[name] for name in sorted(used)}

    def write(self, folder: Path, changed: dict[str, str]) -> Path:
        """Makes an override that is named after its folder, with these files replaced."""
        files, planner = self.files | changed, PLANNER
        if self.backend == "cuda":
            planner = "small_gpu.c"
            files |= time_limit.limited(files, self.kernel) | {planner: CUDA_PLANNER}
        manifest = {"version": 1, "name": folder.name, "op": self.op, "backend": self.backend}
        files["override.yaml"] = json.dumps(manifest | {"source": self.kernel, "planner": planner})
        folder.mkdir(parents=True)
        for name, text in files.items():
            (folder / name).write_text(text)
        return folder


def _starters(op: str, tried_on: list[cases.Case]) -> list[Subject]:
    folder = ROOT / "kernels/ops" / op / "starter"
    return [Subject(f"{op}.starter", op, at, folder / at, tried_on) for at in ("host", "cuda")]


def _shipped(name: str, tried_on: list[cases.Case]) -> Subject:
    op, _, kind = name.partition(".")
    folder = ROOT / "kernels/ops" / op / "overrides" / name
    return Subject(
        f"{op}.shipped-{kind}", op, "host" if kind == "host" else "cuda", folder, tried_on
    )


SUBJECTS = [
    *_starters("rms_norm", cases.RMS_NORM),
    *_starters("rms_norm_backward", cases.RMS_NORM_BACKWARD),
    *_starters("grouped_gemm", cases.GROUPED_GEMM),
    *_starters("prenorm_gemm", cases.PRENORM_GEMM),
    _shipped("rms_norm.host", cases.RMS_NORM),
    _shipped("rms_norm.cuda", cases.RMS_NORM + cases.LONG_ROWS),
    _shipped("rms_norm_backward.cuda", cases.RMS_NORM_BACKWARD + cases.LONG_ROWS),
    _shipped("grouped_gemm.portable", cases.TUNED_GROUPED_GEMM),
    _shipped("grouped_gemm.hopper", cases.TUNED_GROUPED_GEMM),
    _shipped("prenorm_gemm.cuda", cases.PRENORM_GEMM),
]
