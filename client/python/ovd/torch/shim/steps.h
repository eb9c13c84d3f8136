/*
 * Which of libovd's steps a call belongs to, so that a recomputation gets the kernels of its
 * forward pass.
 */
#pragma once

#include <cstdint>

namespace shim::steps
{

struct Place {
    uint64_t step;  /* for ovd_call.step */
    uint64_t flags; /* to add to ovd_call.flags */
};

/* For a call that this thread is about to make. */
Place of_call(bool deterministic);

/* For a call that it has made, outside deterministic mode. Ends a step that is outdated. */
void after_call(bool is_outdated);

/* Lets this thread's next calls have the newest leases, unless it is within a checkpoint. */
void begin_next();

} // namespace shim::steps
