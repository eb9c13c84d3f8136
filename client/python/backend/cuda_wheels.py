"""
NVIDIA's wheels, in place of the CUDA toolkit. cmake/CudaWheels.cmake runs this as a program:

    cuda_wheels.py driver          prints the driver's major version of CUDA, or 0
    cuda_wheels.py locate [MAJOR]  describes the installed wheels in JSON, or says what is wrong
"""

import ctypes
import importlib.metadata
import json
import os
import shutil
import sys
from pathlib import Path

import user_python

# Those of CUDA 13 are its first release, which needs no more than any driver for CUDA 13 has.
VERSIONS = {
    13: {
        "nvidia-cuda-nvcc": "13.0.88",
        "nvidia-nvvm": "13.0.88",
        "nvidia-cuda-crt": "13.0.88",
        "nvidia-cuda-runtime": "13.0.96",
        "nvidia-cuda-cccl": "13.0.85",
        "nvidia-cuda-nvrtc": "13.0.88",
        "nvidia-nvjitlink": "13.0.88",
    },
    12: {
        "nvidia-cuda-nvrtc-cu12": "12.9.86",
        "nvidia-nvfatbin-cu12": "12.9.82",
        "nvidia-cuda-runtime-cu12": "12.9.79",
        "nvidia-cuda-cccl-cu12": "12.9.27",
        "nvidia-nvjitlink-cu12": "12.9.86",
    },
}
# These work together only if they are of one release, which their own requirements do not say.
ONE_RELEASE = {
    13: ("nvidia-cuda-runtime", "nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt"),
    12: ("nvidia-cuda-runtime-cu12", "nvidia-cuda-nvrtc-cu12", "nvidia-nvfatbin-cu12"),
}
# Reads the file alone, since importing torch takes seconds.
_TORCH_CUDA = """
import importlib.util, runpy
folder, = importlib.util.find_spec("torch").submodule_search_locations
print(runpy.run_path(folder + "/version.py")["cuda"])
"""


def driver_major() -> int:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000


def _majors(chosen: str) -> list[int]:
    """The major versions that will do, the best first. A driver runs no later version's code."""
    if chosen:
        if chosen not in map(str, VERSIONS):
            sys.exit(f"OVD_CUDA_WHEELS is '{chosen}', and should be 12 or 13")
        return [int(chosen)]
    if driver := driver_major():
        return [13, 12] if driver >= 13 else [12]
    # Where an image is built there is no driver, and PyTorch shows which one the image is for.
    done = user_python.run_with_torch(_TORCH_CUDA)
    return [12, 13] if done and done.stdout.startswith("12.") else [13, 12]


def requirements(chosen: str) -> list[str]:
    return [f"{name}=={version}" for name, version in VERSIONS[_majors(chosen)[0]].items()]


def _installed(major: int) -> dict[str, importlib.metadata.Distribution]:
    found = {name: [*importlib.metadata.distributions(name=name)] for name in VERSIONS[major]}
    return {name: copies[0] for name, copies in found.items() if copies}


def _release(wheel: importlib.metadata.Distribution) -> str:
    return ".".join(wheel.version.split(".")[:2])


def _wanted(major: int) -> list[str]:
    """What must still be installed. The CUDA runtime's release is kept, as PyTorch pins it."""
    wheels, runtime = _installed(major), ONE_RELEASE[major][0]
    if runtime not in wheels:
        return [f"{name}=={version}" for name, version in VERSIONS[major].items()]
    release = _release(wheels[runtime])
    return [
        f"'{name}=={release}.*'"
        for name in VERSIONS[major]
        if name not in wheels or (name in ONE_RELEASE[major] and _release(wheels[name]) != release)
    ]


def _nvcc(path: Path) -> list[str]:
    # The release is fixed, while the system may be any later one. The host's compiler only
    # preprocesses, and with _GNU_SOURCE a later glibc declares an rsqrt that clashes with CUDA's.
    command = [str(path), "--allow-unsupported-compiler", "-Xcompiler=-U_GNU_SOURCE"]
    command.append("-D_DEFAULT_SOURCE")
    if not shutil.which("g++") and "NVCC_CCBIN" not in os.environ:
        command.append("-ccbin=c++")
    return command


def _describe(major: int) -> dict[str, str]:
    """The values are CMake lists."""
    wheels = _installed(major)
    files = [Path(str(file.locate())) for wheel in wheels.values() for file in wheel.files or ()]
    named = {file.name: file for file in reversed(files)}
    includes = [str(named[name].parent) for name in ("cuda.h", "nvrtc.h", "nvJitLink.h")]
    if major == 12:
        compiler = [sys.executable, str(Path(__file__).with_name("nvrtc_fatbin.py"))]
        compiler += [f"--nvrtc={named['libnvrtc.so.12']}"]
        compiler += [f"--nvfatbin={named['libnvfatbin.so.12']}", f"-I{includes[0]}"]
        compiler += [f"-I{wheels['nvidia-cuda-cccl-cu12'].locate_file('nvidia/cuda_cccl/include')}"]
    else:
        compiler = _nvcc(named["nvcc"])
    return {
        "version": wheels[ONE_RELEASE[major][0]].version,
        "compiler": ";".join(compiler),
        "includes": ";".join(dict.fromkeys(includes)),
    }


def locate(chosen: str = "") -> str:
    majors = _majors(chosen)
    for major in majors:
        if not _wanted(major):
            return json.dumps(_describe(major))
    sys.exit(f"pip install {' '.join(_wanted(majors[0]))}")


if __name__ == "__main__":
    print(driver_major() if sys.argv[1] == "driver" else locate(*sys.argv[2:]))
