/*
 * Picks the calls that are audited in the job under `audit: auto`. Guards and leased native kernels
 * share one budget of time.
 *
 * The caller counts a class's calls, and consults the schedule only after skipping as many as it
 * was last told to.
 */
#pragma once

#include <cstdint>

namespace shim::audit_schedule
{

struct Pick {
    bool is_due;   /* audit this call, and then call `record` or `cancel` */
    uint32_t skip; /* how many calls may go by before the next is offered */
};

/* `calls` is the number of the class's calls since the last one offered, with this one. */
Pick offer(const char *class_name, uint32_t calls);

/* Tells what an audit took, on the host and the GPU together. */
void record(const char *class_name, double seconds);

/* Tells that an audit which was due has not been held. */
void cancel(const char *class_name);

/* Forgets all classes, and what has been spent. */
void reset();

} // namespace shim::audit_schedule
