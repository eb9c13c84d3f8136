#include "tests/client/norm.h"

#include <stdio.h>

static void *allocate(void *context, int tensor, uint64_t bytes)
{
    struct norm *norm = context;

    norm->allocations++;
    norm->allocated_bytes = bytes;
    if (tensor == OVD_WORKSPACE)
        return bytes <= NORM_WORKSPACE_BYTES ? norm->workspace : NULL;
    return norm->memory + norm->job.tensors[tensor].offset;
}

void norm_move(struct norm *norm, char *memory)
{
    norm->memory = memory;
    for (int i = 0; i < JOB_TENSORS; i++) {
        const struct ovd_tensor *tensor = &norm->job.tensors[i];
        norm->views[i] = (struct ovd_view){tensor->name, memory + tensor->offset, tensor->dtype,
                                           tensor->rank, tensor->sizes};
    }
}

void norm_init(struct norm *norm, ovd_client *client)
{
    *norm = (struct norm){
        .workspace = place_allocate(NORM_WORKSPACE_BYTES),
        .call = {sizeof norm->call, "rms_norm", norm->views, JOB_TENSORS, &norm->job.eps, 1,
                 place_gpu(), place_new_stream(), allocate, norm},
        .result = {.size = sizeof norm->result},
    };
    job_init(&norm->job, client, NULL, &norm->copy);
    norm_move(norm, place_allocate(sizeof norm->copy + 16));
    assert_true(norm_fill(norm, 1));
}

static bool put(struct norm *norm)
{
    return place_put(norm->memory, &norm->copy, sizeof norm->copy, norm->call.stream);
}

/*
 * Copies back only the outputs, so that they are checked against the inputs as they were written.
 */
static bool get(struct norm *norm)
{
    size_t inputs = offsetof(struct job_data, y);

    return place_get((char *)&norm->copy + inputs, norm->memory + inputs,
                     sizeof norm->copy - inputs, norm->call.stream);
}

bool norm_fill(struct norm *norm, unsigned seed)
{
    job_fill(&norm->job, seed);
    return put(norm);
}

bool norm_fill_with_magic(struct norm *norm)
{
    job_fill(&norm->job, 1);
    job_make_spin(&norm->job);
    return put(norm);
}

int norm_dispatch(struct norm *norm, int timeout_ms)
{
    return ovd_dispatch(norm->job.client, &norm->call, timeout_ms, &norm->result);
}

bool norm_is_right(struct norm *norm)
{
    return get(norm) && job_is_right(&norm->job);
}

bool norm_is_untouched(struct norm *norm)
{
    return get(norm) && job_is_untouched(&norm->job);
}

int norm_route(struct norm *norm)
{
    static atomic_uint seed;

    if (!norm_fill(norm, ++seed) || norm_dispatch(norm, PATIENT_MS))
        return -1;
    if (norm->result.route == OVD_DECLINED)
        return *norm->result.reason && norm_is_untouched(norm) ? OVD_DECLINED : -1;
    return norm_is_right(norm) ? (int)norm->result.route : -1;
}

int norm_final_route(struct norm *norm)
{
    norm->call.flags |= OVD_CALL_WAIT;
    int route = norm_route(norm);
    norm->call.flags &= ~(uint64_t)OVD_CALL_WAIT;
    return route;
}

void norm_check(struct norm *norm, int route, int expected, const char *by, const char *reason,
                const char *file, int line)
{
    const struct ovd_call_result *result = &norm->result;
    char name[sizeof result->served_by] = "";

    if (by)
        snprintf(name, sizeof name, strcmp(by, "reference") == 0 ? "%s" : "%s.%s", by,
                 fixture_backend());
    if (route == expected && (!by || strcmp(result->served_by, name) == 0) &&
        (!reason || strcmp(result->reason, reason) == 0))
        return;
    print_error("expected route %d by '%s' for '%s', got %d (%d) by '%s' for '%s': %s\n", expected,
                name, reason ? reason : "", route, (int)result->route, result->served_by,
                result->reason, result->detail);
    if (route < 0)
        print_error("the outputs are wrong, or the call failed: %s\n", ovd_last_error());
    _fail(file, line);
}
