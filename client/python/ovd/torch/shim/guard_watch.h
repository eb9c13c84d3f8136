/* Has libovd watch a guarded kernel for hangs and crashes, in both of its passes. */
#pragma once

#include <c10/core/Device.h>
#include <ovd_guard.h>

#include "python.h"

namespace shim::guard
{

/* As PyObject_Call, for the kernel of a lease whose route is OVD_LEASED. */
PyObject *call_watched(ovd_guard_lease *lease, c10::Device device, PyObject *kernel, PyObject *args,
                       PyObject *kwargs);

} // namespace shim::guard
