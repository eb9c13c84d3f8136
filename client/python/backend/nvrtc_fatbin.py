"""
Stands in for nvcc, which NVIDIA's wheels of CUDA 12 lack. It takes the options that
cmake/Cuda.cmake gives to nvcc, compiles with NVRTC, and packs the code with nvFatbin.
"""

import argparse
import ctypes
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# NVRTC has no standard headers. It gets the daemon's stand-in for the C library's.
_C_LIBRARY = '#include "daemon/roles/compiler/standard_library.cuh"\n'
_C_HEADERS = ("assert", "float", "limits", "math", "stdbool", "stddef", "stdint", "stdio", "string")
HEADERS = {f"{name}.h": _C_LIBRARY for name in _C_HEADERS} | {
    "type_traits": "#include <cuda/std/type_traits>\nnamespace std { using namespace cuda::std; }\n"
}


def _strings(texts: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*map(os.fsencode, texts))


def _call(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    if status := library[name](*arguments):
        sys.exit(f"{name} failed with status {status}")


def _fetch(library: ctypes.CDLL, size_name: str, name: str, handle: ctypes.c_void_p) -> bytes:
    size = ctypes.c_size_t()
    _call(library, size_name, handle, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(library, name, handle, buffer)
    return buffer.raw


def load_nvrtc(path: Path) -> ctypes.CDLL:
    # NVRTC loads this by name, and would not look in its own folder.
    for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(path))


def known_archs(nvrtc: ctypes.CDLL) -> list[int]:
    count = ctypes.c_int()
    _call(nvrtc, "nvrtcGetNumSupportedArchs", ctypes.byref(count))
    archs = (ctypes.c_int * count.value)()
    _call(nvrtc, "nvrtcGetSupportedArchs", archs)
    return list(archs)


def compile_cubin(nvrtc: ctypes.CDLL, source: Path, options: list[str]) -> bytes:
    program = ctypes.c_void_p()
    headers = (len(HEADERS), _strings([*HEADERS.values()]), _strings([*HEADERS]))
    text = (source.read_bytes(), os.fsencode(source.name))
    _call(nvrtc, "nvrtcCreateProgram", ctypes.byref(program), *text, *headers)
    if nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
        log = _fetch(nvrtc, "nvrtcGetProgramLogSize", "nvrtcGetProgramLog", program)
        sys.exit(log.rstrip(b"\0").decode(errors="replace"))
    cubin = _fetch(nvrtc, "nvrtcGetCUBINSize", "nvrtcGetCUBIN", program)
    _call(nvrtc, "nvrtcDestroyProgram", ctypes.byref(program))
    return cubin


def pack(nvfatbin: ctypes.CDLL, cubins: dict[str, bytes]) -> bytes:
    fatbin, options = ctypes.c_void_p(), ["-64", "-cuda", "-host=linux", "-compress=false"]
    count = ctypes.c_size_t(len(options))
    _call(nvfatbin, "nvFatbinCreate", ctypes.byref(fatbin), _strings(options), count)
    for arch, cubin in cubins.items():
        size = ctypes.c_size_t(len(cubin))
        _call(nvfatbin, "nvFatbinAddCubin", fatbin, cubin, size, arch.encode(), b"ovd")
    return _fetch(nvfatbin, "nvFatbinSize", "nvFatbinGet", fatbin)


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("--nvrtc", "--nvfatbin", "-o", "-MF"):
        parser.add_argument(name, type=Path)
    for name in ("-I", "-gencode"):
        parser.add_argument(name, action="append", default=[])
    for name in ("--list-gpu-code", "--fatbin", "-MD"):
        parser.add_argument(name, action="store_true")
    for name in ("-std", "--threads", "--Werror"):
        parser.add_argument(name)
    parser.add_argument("source", type=Path, nargs="?")
    given = parser.parse_args()

    nvrtc = load_nvrtc(given.nvrtc)
    if given.list_gpu_code:
        print(*(f"sm_{arch}" for arch in known_archs(nvrtc)), sep="\n")
        return
    options = [f"-std={given.std}", "--device-as-default-execution-space", "--no-cache"]
    options += [f"-I{folder}" for folder in given.I]
    archs = [target.rpartition("sm_")[2] for target in given.gencode]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        each = [[*options, f"-arch=sm_{sm}"] for sm in archs]
        compiled = pool.map(lambda words: compile_cubin(nvrtc, given.source, words), each)
        cubins = dict(zip(archs, compiled, strict=True))
    given.o.write_bytes(pack(ctypes.CDLL(str(given.nvfatbin)), cubins))
    # NVRTC does not tell which headers it read. Depending on no real file, this is always rebuilt.
    given.MF.write_text(f"{given.o.name}: unknown-headers\n")


if __name__ == "__main__":
    main()
