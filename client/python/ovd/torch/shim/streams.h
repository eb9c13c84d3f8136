/* What the shim asks the CUDA driver about PyTorch's GPUs and streams. */
#pragma once

#include <c10/core/Device.h>

namespace shim::streams
{

/* PyTorch's current stream, as a CUstream. NULL on the CPU. */
void *current(c10::Device device);

/* Whether the current stream is being captured into a CUDA graph. */
bool is_captured(c10::Device device);

/*
 * Whether all of PyTorch's streams but the current one are idle. Loading a kernel waits for every
 * stream, and blocks other threads' launches meanwhile, so it is done only then.
 */
bool are_others_idle(c10::Device device);

/* The major number of a GPU's compute capability. */
int major_of(c10::Device device);

} // namespace shim::streams
