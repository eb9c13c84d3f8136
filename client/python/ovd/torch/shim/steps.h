/* Which of libovd's steps a call belongs to, so that a recomputation gets its forward pass's
 * kernels. */
#pragma once

#include <cstdint>

namespace shim::steps
{

/* For a call that this thread is about to make: its ovd_call.step. */
uint64_t of_call(bool deterministic);

/* Lets this thread's next calls have the newest leases, unless it is within a checkpoint. */
void begin_next();

} // namespace shim::steps
