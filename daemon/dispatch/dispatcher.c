#include "daemon/dispatch/dispatcher.h"

const struct registry *dispatcher_registry(const struct dispatcher *dispatcher)
{
    return live_policy_state(dispatcher->policy)->registry;
}

struct origin dispatcher_origin(const struct dispatcher *dispatcher, const struct device *device,
                                uid_t user)
{
    return (struct origin){dispatcher->machine.backend,
                           device->arch,
                           device->name,
                           device->model,
                           device->number,
                           user};
}

void dispatcher_wake(struct dispatcher *dispatcher)
{
    uv_idle_start(&dispatcher->wake, dispatcher->on_wake);
}

void dispatcher_close_shared_fd(struct dispatcher *dispatcher, struct shared_fd *shared)
{
    if (shared->fd < 0)
        return;
    for (int i = 0; i < dispatcher->machine.device_count; i++) {
        executor_revoke(&dispatcher->executors[i], shared);
        executor_revoke(&dispatcher->trial_executors[i], shared);
    }
    shared_fd_close(shared, dispatcher->loop);
}
