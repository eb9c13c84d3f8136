#include "client/lib/executor_pidfds.h"

#include <poll.h>
#include <unistd.h>

static void forget(struct executor_pidfds *executors, uint32_t device)
{
    if (executors->held >> device & 1)
        close(executors->pidfds[device]);
    executors->held &= ~(UINT64_C(1) << device);
}

void executor_pidfds_clear(struct executor_pidfds *executors)
{
    for (uint32_t device = 0; device < WIRE_MAX_DEVICES; device++)
        forget(executors, device);
}

void executor_pidfds_update(struct executor_pidfds *executors, const Ovd__Reply *reply, int *fd)
{
    if (reply->body_case == OVD__REPLY__BODY_GOODBYE)
        executor_pidfds_clear(executors);
    if (reply->body_case != OVD__REPLY__BODY_WATCH || reply->watch->device >= WIRE_MAX_DEVICES ||
        *fd < 0)
        return;
    forget(executors, reply->watch->device);
    executors->held |= UINT64_C(1) << reply->watch->device;
    executors->pidfds[reply->watch->device] = *fd;
    *fd = -1;
}

int executor_pidfds_await_exit(struct executor_pidfds *executors, uint64_t deadline_ns,
                               struct error *err)
{
    for (uint32_t device = 0; device < WIRE_MAX_DEVICES; device++) {
        if (executors->held >> device & 1 &&
            frame_wait(executors->pidfds[device], POLLIN, deadline_ns, err))
            return ERR_TIMEOUT;
        forget(executors, device);
    }
    return 0;
}
