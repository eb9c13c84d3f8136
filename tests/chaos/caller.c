#include "tests/chaos/caller.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/array.h"
#include "tests/client/place.h"

#define LONGEST_PAUSE_US 120000
#define BACK_OFF_US 100000
#define SETTLE_MS 100
#define DISPATCHES_PER_SHAPE 16

/* The shortest timeout expires at any delay, and the longest outlasts every disruption. */
static const int TIMEOUTS_MS[] = {20, 100, 1000, 1000, 10000, 10000, 10000, 10000};

static bool one_in(struct caller *caller, int count)
{
    return rand_r(&caller->seed) % count == 0;
}

static void report_failure(const struct caller *caller, const char *what, const char *detail)
{
    const struct sample *sample = &caller->sample;

    printf("failure %s (%s): %s of m=%" PRId64 " n=%" PRId64 "%s\n", what, detail,
           caller->buffer ? "ovd_run" : "ovd_dispatch", sample->sizes[0], sample->sizes[1],
           sample->kind->in_place ? " in place" : "");
}

static void report_call(const struct caller *caller, const char *served_by, const char *reason,
                        const char *denial, uint64_t began_ns, uint64_t ended_ns)
{
    const struct sample *sample = &caller->sample;

    printf("call %s,%s,%s,%s,%" PRId64 ",%" PRId64 ",%s,%s,%" PRIu64 ",%" PRIu64 "\n",
           caller->buffer ? "ovd_run" : "ovd_dispatch", served_by, reason, denial, sample->sizes[0],
           sample->sizes[1], sample->kind->dtype == OVD_F32 ? "f32" : "bf16",
           sample->kind->in_place ? "yes" : "no", began_ns, ended_ns);
}

static void check_time(struct caller *caller, uint64_t began_ns, int timeout_ms)
{
    struct client_pool *pool = caller->pool;
    uint64_t due_ns = began_ns + (uint64_t)timeout_ms * NS_PER_MS, now_ns = clock_now_ns();
    uint64_t overrun_us = now_ns > due_ns ? (now_ns - due_ns) / 1000 : 0;
    uint64_t worst_us = pool->worst_overrun_us;
    char detail[64];

    while (overrun_us > worst_us &&
           !atomic_compare_exchange_weak(&pool->worst_overrun_us, &worst_us, overrun_us))
        ;
    if (overrun_us > pool->allowance_ms * 1000) {
        snprintf(detail, sizeof detail, "%" PRIu64 " ms after one of %d ms", overrun_us / 1000,
                 timeout_ms);
        report_failure(caller, "past its deadline", detail);
    }
}

static void check_answer(struct caller *caller, const char *block, const char *served_by)
{
    const char *fault = sample_find_fault(&caller->sample, block);

    if (fault)
        report_failure(caller, fault, served_by);
    caller->pool->checked++;
    caller->pool->overridden += strcmp(served_by, "reference") != 0;
    caller->pool->in_place += caller->sample.kind->in_place;
}

static void count_error(struct caller *caller, int rc)
{
    struct client_pool *pool = caller->pool;

    if (rc == OVD_ERR_NO_DAEMON || rc == OVD_ERR_DISCONNECTED)
        pool->no_daemon++;
    else if (rc == OVD_ERR_TIMEOUT)
        pool->timeouts++;
    else if (rc == OVD_ERR_UNSETTLED)
        pool->unsettled++;
    else if (rc == OVD_ERR_DEVICE)
        pool->device_errors++;
    else
        report_failure(caller, "an error that no outage explains", ovd_last_error());
}

/* Once a failed call is settled, its memory is the caller's again. */
static void recover(struct caller *caller, int rc)
{
    const struct sample *sample = &caller->sample;
    uint64_t limit_ns = clock_after_ms(PATIENT_MS);

    count_error(caller, rc);
    while (rc == OVD_ERR_UNSETTLED && clock_now_ns() < limit_ns) {
        uint64_t began_ns = clock_now_ns();
        rc = ovd_settle(caller->client, SETTLE_MS) ? OVD_ERR_UNSETTLED : 0;
        check_time(caller, began_ns, SETTLE_MS);
    }
    if (rc == OVD_ERR_UNSETTLED)
        report_failure(caller, "never settled", ovd_last_error());
    memcpy(caller->memory, sample->before, sample->bytes);
    usleep(BACK_OFF_US);
    if (memcmp(caller->memory, sample->before, sample->bytes) != 0)
        report_failure(caller, "written to after it was settled", ovd_strerror(rc));
}

static void run(struct caller *caller, int timeout_ms)
{
    struct sample *sample = &caller->sample;
    struct ovd_request request = {sizeof request, "rms_norm",   sample->tensors,
                                  SAMPLE_TENSORS, &sample->eps, 1};
    struct ovd_result result = {sizeof result};

    request.flags = one_in(caller, 50) ? OVD_RUN_WAIT : 0;
    for (int i = 0; i < SAMPLE_TENSORS; i++)
        sample->tensors[i].buffer = caller->buffer;
    memcpy(caller->memory, sample->before, sample->bytes);

    uint64_t began_ns = clock_now_ns();
    int rc = ovd_run(caller->client, &request, timeout_ms, &result);
    check_time(caller, began_ns, timeout_ms);
    if (rc) {
        recover(caller, rc);
        return;
    }
    report_call(caller, result.served_by, result.reason, result.denial, began_ns, clock_now_ns());
    check_answer(caller, caller->memory, result.served_by);
}

static int call_dispatch(struct caller *caller, int timeout_ms, struct ovd_call_result *result)
{
    const struct sample *sample = &caller->sample;
    struct ovd_view views[SAMPLE_TENSORS];
    struct ovd_call call = {sizeof call,  "rms_norm", views,       SAMPLE_TENSORS,
                            &sample->eps, 1,          place_gpu(), caller->stream};

    call.flags = one_in(caller, 2) ? OVD_CALL_OR_REFERENCE : 0;
    for (int i = 0; i < SAMPLE_TENSORS; i++) {
        const struct ovd_tensor *tensor = &sample->tensors[i];
        views[i] = (struct ovd_view){tensor->name, caller->memory + tensor->offset, tensor->dtype,
                                     tensor->rank, tensor->sizes};
    }
    *result = (struct ovd_call_result){sizeof *result};
    return ovd_dispatch(caller->client, &call, timeout_ms, result);
}

static void dispatch(struct caller *caller, int timeout_ms)
{
    const struct sample *sample = &caller->sample;
    struct ovd_call_result result;
    bool put = place_put(caller->memory, sample->before, sample->bytes, caller->stream);
    uint64_t began_ns = clock_now_ns();
    int rc = call_dispatch(caller, timeout_ms, &result);
    uint64_t ended_ns = clock_now_ns();

    check_time(caller, began_ns, timeout_ms);
    if (rc) {
        report_failure(caller, "an error in place of a decline", ovd_last_error());
    } else if (!put || !place_get(caller->after, caller->memory, sample->bytes, caller->stream)) {
        report_failure(caller, "the caller's own GPU context is broken", result.served_by);
    } else if (result.route == OVD_DECLINED) {
        caller->pool->declined++;
        report_call(caller, "", result.reason, "", began_ns, ended_ns);
        if (memcmp(caller->after, sample->before, sample->bytes) != 0)
            report_failure(caller, "written to though declined", result.reason);
    } else {
        caller->pool->leased += result.route == OVD_LEASED;
        caller->pool->copied += result.route == OVD_ISOLATED;
        report_call(caller, result.served_by, result.reason, "", began_ns, ended_ns);
        check_answer(caller, caller->after, result.served_by);
    }
}

void *caller_work(void *context)
{
    struct caller *caller = context;
    struct client_pool *pool = caller->pool;

    /* This gives the thread a GPU context, which its own copies need. */
    if (!caller->buffer && place_is_gpu()) {
        sample_draw(&caller->sample, pool->kinds, &caller->seed);
        call_dispatch(caller, 1000, &(struct ovd_call_result){0});
    }
    while (!pool->stop) {
        int timeout_ms = TIMEOUTS_MS[(size_t)rand_r(&caller->seed) % ARRAY_COUNT(TIMEOUTS_MS)];
        size_t kind = (size_t)rand_r(&caller->seed) % pool->kind_count;

        /* Only a client that repeats a shape can show whether its lease was revoked. */
        if (caller->buffer || !caller->sample.kind || one_in(caller, DISPATCHES_PER_SHAPE))
            sample_draw(&caller->sample, &pool->kinds[kind], &caller->seed);
        if (caller->buffer)
            run(caller, timeout_ms);
        else
            dispatch(caller, timeout_ms);
        pool->calls++;
        /* Calls come in bursts, and leave the compilers a share of the processors. */
        if (one_in(caller, 2))
            usleep((unsigned)rand_r(&caller->seed) % LONGEST_PAUSE_US);
    }
    return NULL;
}
