#include "tests/bench/decider.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "daemon/dispatch/scheduler.h"
#include "daemon/registry/installed.h"
#include "tests/bench/measure.h"

#define TIMEOUT_MS 60000

/* No request waits here, so there is nobody to tell. */
static void on_woken(struct dispatcher *dispatcher)
{
    (void)dispatcher;
}

static void on_written(void *dispatcher)
{
    dispatcher_wake(dispatcher);
}

static int open_parts(struct dispatcher *dispatcher, const char *state, struct error *err)
{
    uv_loop_t *loop = dispatcher->loop;
    struct registry_folders folders = {installed_folder()};
    char *policy = alloc_format("%s/policy.yaml", state);
    int rc =
        live_policy_open(loop, policy, true, &folders, &dispatcher->policy, err) ||
        store_open(loop, state, &store_denials, on_written, dispatcher, &dispatcher->denylist.store,
                   err) ||
        store_open(loop, state, &store_proofs, on_written, dispatcher, &dispatcher->proofs, err) ||
        store_open(loop, state, &store_faults, on_written, dispatcher, &dispatcher->faults.store,
                   err) ||
        machine_probe(loop, MACHINE_AUTO, NULL, &dispatcher->machine, err);

    free(policy);
    free((char *)folders.shipped);
    return rc;
}

void decider_open(struct decider *decider, const struct subject *subject)
{
    struct dispatcher *dispatcher = &decider->dispatcher;
    const struct op *op;
    struct error err;
    char keys[64];

    dispatcher->loop = uv_default_loop();
    dispatcher->woken = on_woken;
    dispatcher->cache_folder = alloc_format("%s/cache", subject->folder);
    snprintf(keys, sizeof keys, "m=%" PRId64 " n=%" PRId64, subject->sizes[0], subject->sizes[1]);
    if (op_find("rms_norm", &op, &err) || shape_example_text(op, keys, &decider->call, &err) ||
        open_parts(dispatcher, subject->folder, &err))
        measure_fail(err.message);
    scheduler_start(dispatcher, subject->folder,
                    &(struct executor_settings){.loop = dispatcher->loop,
                                                .backend = dispatcher->machine.backend,
                                                .idle_exit_ms = TIMEOUT_MS,
                                                .reference_timeout_ms = TIMEOUT_MS});

    uint64_t deadline_ns = clock_after_ms(TIMEOUT_MS);
    for (decider_decide(decider, false); *decider->outcome.reason; decider_decide(decider, false)) {
        if (clock_now_ns() > deadline_ns)
            measure_fail(decider->outcome.detail);
        uv_run(dispatcher->loop, UV_RUN_NOWAIT);
        uv_sleep(1);
    }
}

void decider_decide(struct decider *decider, bool afresh)
{
    struct dispatcher *dispatcher = &decider->dispatcher;
    struct known_call *known =
        known_call_get(dispatcher, &decider->call, dispatcher->machine.devices, 0);
    struct decision decision;

    if (afresh) {
        known->policy_serial = 0;
        dispatcher->denylist.serial++;
    }
    decide_and_start(known, clock_now_ns(), PREFERENCES_NONE, &decision);
    decide_outcome(&decision, &decider->outcome);
    known_call_release(known);
}
