/*
 * The key under which a guard remembers an exact call: all that _guard/calls/call_class.py reads of
 * the arguments and of PyTorch's modes. Calls with equal keys are served alike.
 */
#pragma once

#include <ATen/core/Tensor.h>

#include "python.h"

namespace shim::guard
{

/* NULL unless the object is a plain tensor. It is valid while the object is. */
c10::TensorImpl *tensor_of(PyObject *object);

/*
 * A hash of 128 bits as a bytes object, which is empty if the arguments have no key. Bit i of
 * `varying` says that the value of leaf i changes from call to call, and is to be left out.
 */
python::Object key_of(PyObject *args, PyObject *kwargs, uint64_t varying, bool deterministic);

} // namespace shim::guard
