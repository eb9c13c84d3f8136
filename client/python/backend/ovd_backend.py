"""The build back end: scikit-build-core's, which also asks for NVIDIA's wheels if it needs them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import cuda_wheels
from scikit_build_core import build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, str | list[str]] | None

_CMAKE_FALSE = re.compile(r"|0|OFF|NO|FALSE|N|IGNORE|(.*-)?NOTFOUND", re.IGNORECASE)
_PROBE = """
cmake_minimum_required(VERSION 3.25)
project(probe C)
include("${OVD_CUDA_MODULE}")
"""


def _cmake_defines(settings: Settings) -> dict[str, str]:
    """The variables that the user sets for CMake. Of the ways to set one, the last here wins."""
    given = {
        key.removeprefix("skbuild."): value if isinstance(value, str) else ";".join(value)
        for key, value in (settings or {}).items()
    }
    words = [f"-D{key.split('.', 2)[2]}={given[key]}" for key in given if "cmake.define." in key]
    words += [f"-D{pair}" for pair in os.environ.get("SKBUILD_CMAKE_DEFINE", "").split(";")]
    words += (os.environ.get("SKBUILD_CMAKE_ARGS") or given.get("cmake.args", "")).split(";")
    words += shlex.split(os.environ.get("CMAKE_ARGS", ""))
    return dict(re.findall(r"^-D\s*(\w+)(?::\w+)?=(.*)$", "\n".join(words), re.MULTILINE))


def _finds_cuda(defines: dict[str, str]) -> bool:
    """Asks the build's own CMake code, since no other search would always agree with it."""
    defines = defines | {
        "SKBUILD": "ON",
        "OVD_CUDA": "ON",
        "OVD_CUDA_MODULE": str(Path("cmake/Cuda.cmake").absolute()),
        "Python_EXECUTABLE": sys.executable,
    }
    command = [os.environ.get("CMAKE_EXECUTABLE") or "cmake"]
    command += ["-GNinja"] if shutil.which("ninja") else []
    command += [f"-D{name}={value}" for name, value in defines.items()]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "CMakeLists.txt").write_text(_PROBE)
        try:
            done = subprocess.run([*command, "-S", folder, "-B", folder], capture_output=True)
        except OSError:
            # CMake is still to be installed. The build will prefer a toolkit to the wheels.
            return False
    return done.returncode == 0


def _cuda_requirements(settings: Settings) -> list[str]:
    defines = _cmake_defines(settings)
    if _CMAKE_FALSE.fullmatch(defines.get("OVD_CUDA", "ON")) or _finds_cuda(defines):
        return []
    requirements = cuda_wheels.requirements(defines.get("OVD_CUDA_WHEELS", ""))
    # pip shows this if it then cannot get them.
    print(
        "ovd: there is no CUDA toolkit to use, so the build takes NVIDIA's wheels. To build the "
        "host back end only, without them, add -Ccmake.define.OVD_CUDA=OFF",
        file=sys.stderr,
    )
    return requirements


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _cuda_requirements(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    usual = build.get_requires_for_build_editable(config_settings)
    return usual + _cuda_requirements(config_settings)
