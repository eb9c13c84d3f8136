#include "daemon/monitor/health.h"

#include "daemon/dispatch/trial_queue.h"

char *health_of_device(const struct monitor *monitor, int index, char out[FAILURE_DETAIL_BYTES])
{
    const struct executor *executor = &monitor->dispatcher->executors[index];
    uint64_t waiting_ms = executor_waiting_ms(executor);

    text_copy(out, FAILURE_DETAIL_BYTES, executor->problem);
    if (!*out && waiting_ms > monitor->stall_timeout_ms)
        snprintf(out, FAILURE_DETAIL_BYTES, "it has work, and has finished none for %.1f s",
                 (double)waiting_ms / 1000);
    return out;
}

static void add_problem(void *context, const char *problem)
{
    struct health_problems *problems = context;

    for (size_t i = 0; problem && i < problems->count; i++) {
        if (strcmp(problems->list[i], problem) == 0)
            return;
    }
    if (problem && *problem && problems->count < HEALTH_MAX_PROBLEMS)
        problems->list[problems->count++] = (char *)problem;
}

struct health_problems health_problems(const struct monitor *monitor)
{
    const struct dispatcher *dispatcher = monitor->dispatcher;
    const struct registry *registry = dispatcher_registry(dispatcher);
    const struct variant *variant;
    struct health_problems problems = {0};

    for (size_t i = 0; i < MONITOR_STORES; i++)
        add_problem(&problems, store_problem(monitor->stores[i]));
    add_problem(&problems, monitor->server->repair_problem.message);
    add_problem(&problems, dispatcher->generation.problem.message);
    add_problem(&problems, dispatcher->cache_problem.message);
    add_problem(&problems, dispatcher->machine.cc.problem);
    add_problem(&problems, dispatcher->machine.nvrtc.problem);
    for (int i = 0; i < dispatcher->machine.device_count; i++) {
        if (dispatcher->machine.devices[i].is_under_mps)
            add_problem(&problems,
                        "no trial is held, and only stored proofs serve: " MACHINE_WHY_MPS);
    }
    LIST_FOREACH (variant, &dispatcher->variants, link) {
        if (variant->backoff.count)
            add_problem(&problems, variant->backoff.detail);
    }
    for (size_t i = 0; i < registry->problem_count; i++)
        add_problem(&problems, registry->problems[i]);
    trial_queue_list_problems(dispatcher, add_problem, &problems);
    return problems;
}
