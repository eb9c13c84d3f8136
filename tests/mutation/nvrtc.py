"""`nvrtc.py FILE OPTION...` prints a kernel's PTX. It is a program so that it can be timed out."""

import ctypes
import ctypes.util
import sys
from pathlib import Path

TOOLKIT = Path("/usr/local/cuda")


def main(source: str, *options: str) -> int:
    nvrtc = ctypes.CDLL(ctypes.util.find_library("nvrtc") or str(TOOLKIT / "lib64/libnvrtc.so"))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    words = [word.encode() for word in (*options, f"-I{TOOLKIT}/include")]

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), Path(source).read_bytes(), None, 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, len(words), (ctypes.c_char_p * len(words))(*words)):
        return 1
    nvrtc.nvrtcGetPTXSize(program, ctypes.byref(size))
    ptx = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetPTX(program, ptx)
    sys.stdout.buffer.write(ptx.value)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
