#include "client/lib/executor_pidfds.h"

#include <poll.h>
#include <unistd.h>

static void forget(struct watch *watch, uint32_t device)
{
    if (watch->held >> device & 1)
        close(watch->pidfds[device]);
    watch->held &= ~(UINT64_C(1) << device);
}

void watch_clear(struct watch *watch)
{
    for (uint32_t device = 0; device < WIRE_MAX_DEVICES; device++)
        forget(watch, device);
}

void watch_update(struct watch *watch, const Ovd__Reply *reply, int *fd)
{
    if (reply->body_case == OVD__REPLY__BODY_GOODBYE)
        watch_clear(watch);
    if (reply->body_case != OVD__REPLY__BODY_WATCH || reply->watch->device >= WIRE_MAX_DEVICES ||
        *fd < 0)
        return;
    forget(watch, reply->watch->device);
    watch->held |= UINT64_C(1) << reply->watch->device;
    watch->pidfds[reply->watch->device] = *fd;
    *fd = -1;
}

int watch_await(struct watch *watch, uint64_t deadline_ns, struct error *err)
{
    for (uint32_t device = 0; device < WIRE_MAX_DEVICES; device++) {
        if (watch->held >> device & 1 &&
            frame_wait(watch->pidfds[device], POLLIN, deadline_ns, err))
            return ERR_TIMEOUT;
        forget(watch, device);
    }
    return 0;
}
