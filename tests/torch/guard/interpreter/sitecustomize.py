"""
Supplies what Triton's interpreter lacks to run Liger's kernels on the CPU. With this folder on
PYTHONPATH, a job and its trial workers all load it.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

convert, patch_tensor = interpreter._implicit_cvt, interpreter._patch_lang_tensor


def convert_floats_too(value):
    if not isinstance(value, float):
        return convert(value)
    data = numpy.array([value], dtype=numpy.float32)
    return tl.tensor(interpreter.TensorHandle(data, tl.float32), tl.float32)


def patch_index_too(tensor, scope):
    patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


interpreter._implicit_cvt, interpreter._patch_lang_tensor = convert_floats_too, patch_index_too
libdevice.rsqrt = lambda x: tl.math.rsqrt(x)
libdevice.tanh = lambda x: 2 / (1 + tl.math.exp(-2 * x)) - 1
