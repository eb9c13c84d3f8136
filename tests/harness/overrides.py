"""Copies of the repository's overrides, for tests to edit."""

import re
import shutil

from harness import ROOT

# The one form that the repository's manifests use.
INCLUDE_LINE = re.compile(r"^include: \[(.*)\]\n", re.MULTILINE)


def shipped_folder(name):
    """A shipped override's folder in the source tree."""
    return ROOT / "kernels/ops" / name.partition(".")[0] / "overrides" / name


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flat_copy(source, destination):
    """Copies an override with the files that it includes, as ovd does. Returns `destination`."""
    manifest = (source / "override.yaml").read_text()
    included = [name for line in INCLUDE_LINE.findall(manifest) for name in line.split(", ")]
    for folder in reversed([".", *included]):
        shutil.copytree(source / folder, destination, dirs_exist_ok=True)
    (destination / "override.yaml").write_text(INCLUDE_LINE.sub("", manifest))
    return destination
