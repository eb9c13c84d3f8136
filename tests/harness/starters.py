"""Overrides that tests make by editing a right one, such as a starter of `ovctl override new`."""

import re

from harness import ROOT
from harness.overrides import flat_copy

OPS = ("rms_norm", "rms_norm_backward", "grouped_gemm", "prenorm_gemm")
# The starter declines e4m3, so this stands in for it.
BLOCK_SCALED = ROOT / "tests/scenario/overrides/block_scaled"


def add_starter(daemon, name, op):
    """Installs the op's starter in a daemon that has not started. Gives its folder."""
    daemon.ovctl("override", "new", name, op, "--backend", daemon.backend)
    daemon.overrides.append(daemon.folder / name)
    return daemon.overrides[-1]


def edited_copy(base, backend, edits, folder):
    """
    Makes an override that has its folder's name. `base` is an op, for its starter, or an override's
    path without the back end. Each edit is a text that its sources have once, and a replacement.
    """
    starter = ROOT / f"kernels/ops/{base}/starter/{backend}"
    flat_copy(starter if base in OPS else base.with_suffix(f".{backend}"), folder)
    manifest = folder / "override.yaml"
    manifest.write_text(re.sub("(?m)^name: .*", f"name: {folder.name}", manifest.read_text()))
    for old, new in edits:
        found = [path for path in folder.iterdir() for _ in range(path.read_text().count(old))]
        assert len(found) == 1, f"{old!r} is in {[path.name for path in found]}"
        found[0].write_text(found[0].read_text().replace(old, new))
    return folder
