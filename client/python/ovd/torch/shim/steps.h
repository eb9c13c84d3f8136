/*
 * Which of libovd's steps a call belongs to, so that a recomputation gets the kernels of its
 * forward pass.
 */
#pragma once

#include <cstdint>

namespace shim::steps
{

struct CallStep {
    uint64_t step;  /* for ovd_call.step */
    uint64_t flags; /* to add to ovd_call.flags */
};

/* The step and flags for a call that this thread is about to make. */
CallStep of_call(bool deterministic);

/*
 * Call this after a call that had a step, outside deterministic mode. If a better kernel is ready,
 * it arranges for the step to end.
 */
void after_call(bool is_outdated);

/* As after_call(true), for a kernel that has been denied. That ends a deterministic step too. */
void after_denial();

/*
 * Begins a new step, so that this thread's next calls get the newest leases. Does nothing inside a
 * checkpoint or a backward pass.
 */
void begin_next();

} // namespace shim::steps
