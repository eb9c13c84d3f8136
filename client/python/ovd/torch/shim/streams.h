/* What the shim asks the CUDA driver about PyTorch's GPUs and streams. */
#pragma once

#include <c10/core/Device.h>

namespace shim::streams
{

/* The current one, as a CUstream. NULL on the CPU. */
void *current(c10::Device device);

/* Whether the current stream is being captured into a CUDA graph. */
bool is_captured(c10::Device device);

/*
 * Loading a kernel waits for all that the GPU has been given, and holds up every other thread's
 * launches meanwhile. This says whether that is the current stream's work alone.
 */
bool are_others_idle(c10::Device device);

/* Of a GPU's compute capability. */
int major_of(c10::Device device);

} // namespace shim::streams
