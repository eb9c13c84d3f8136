/* What ovd_run sends, what it reports, and what it refuses. */
#include <stdio.h>

#include "tests/client/job.h"

static void test_reports_what_served(void **state)
{
    struct fixture *fixture = *state;
    char shipped[64];
    struct job job;

    snprintf(shipped, sizeof shipped, "rms_norm.%s", fixture_backend());
    job_create(&job, fixture->client);
    job.request.flags = OVD_RUN_WAIT;
    assert_runs_right(&job);
    assert_string_equal(job.result.served_by, shipped);
    assert_string_equal(job.result.reason, "");
    assert_string_equal(job.result.device, ovd_device_name(fixture->client, 0));
    assert_true(job.result.kernel_us > 0);

    job.request.flags = OVD_RUN_REFERENCE;
    assert_runs_right(&job);
    assert_string_equal(job.result.served_by, "reference");

    job.request.flags = 0;
    job.sizes[1] = 24;
    assert_ok(job_run(&job, PATIENT_MS));
    assert_string_equal(job.result.reason, "policy");
    assert_string_equal(job.result.rule, "banned");
    assert_ok(ovd_run(fixture->client, &job.request, PATIENT_MS, NULL));
}

static void test_reports_a_fallback(void **state)
{
    struct fixture *fixture = *state;
    struct job job;

    job_create(&job, fixture->client);
    job.request.flags = OVD_RUN_WAIT;
    job_make_spin(&job);
    assert_runs_right(&job);
    assert_string_equal(job.result.served_by, "reference");
    assert_string_equal(job.result.reason, "launch_timeout");
    assert_string_not_equal(job.result.detail, "");
    assert_int_equal(strlen(job.result.denial), 16);
}

static void test_sends_strides(void **state)
{
    struct fixture *fixture = *state;
    struct job job;

    job_create(&job, fixture->client);
    job.tensors[JOB_X].strides = (int64_t[]){0, 1};
    assert_ok(job_run(&job, PATIENT_MS));
    assert_false(job_is_right(&job));
    for (int row = 1; row < JOB_MAX_ROWS; row++)
        memcpy(job.data->x[row], job.data->x[0], sizeof job.data->x[0]);
    assert_true(job_is_right(&job));
}

/* Changes one field, expects a refusal, and changes it back. */
#define assert_refused(job, field, value, code, words)          \
    do {                                                        \
        __typeof__((job).field) saved = (job).field;            \
        (job).field = (value);                                  \
        assert_fails(job_run(&(job), PATIENT_MS), code, words); \
        (job).field = saved;                                    \
    } while (0)

static void test_refuses_what_it_cannot_send(void **state)
{
    struct fixture *fixture = *state;
    static char long_name[70000];
    struct job job, foreign;
    ovd_client *other;

    memset(long_name, 'a', sizeof long_name - 1);
    assert_ok(ovd_connect(fixture->socket, PATIENT_MS, &other));
    job_create(&foreign, other);
    job_create(&job, fixture->client);

    assert_fails(job_run(&job, 0), OVD_ERR_INVALID, "timeout_ms is 0");
    assert_fails(ovd_run(job.client, NULL, PATIENT_MS, NULL), OVD_ERR_INVALID, "request is NULL");
    assert_refused(job, client, NULL, OVD_ERR_INVALID, "client is NULL");
    assert_refused(job, request.size, 0, OVD_ERR_INVALID, "request.size is 0");
    assert_refused(job, result.size, SIZE_MAX, OVD_ERR_INVALID, "result.size");
    assert_refused(job, request.op, NULL, OVD_ERR_INVALID, "request.op");
    assert_refused(job, request.op, long_name, OVD_ERR_LIMIT, "at most 65536");
    assert_refused(job, request.flags, 64, OVD_ERR_UNSUPPORTED, "0x40");
    assert_refused(job, request.tensors, NULL, OVD_ERR_INVALID, "request.tensors");
    assert_refused(job, request.tensor_count, 33, OVD_ERR_LIMIT, "33 tensors");
    assert_refused(job, request.scalar_count, 33, OVD_ERR_LIMIT, "33 scalars");
    assert_refused(job, eps.name, NULL, OVD_ERR_INVALID, "scalar 0");
    assert_refused(job, tensors[JOB_Y].name, NULL, OVD_ERR_INVALID, "tensor 2");
    assert_refused(job, tensors[JOB_Y].buffer, NULL, OVD_ERR_INVALID, "'y' has no buffer");
    assert_refused(job, tensors[JOB_Y].buffer, foreign.buffer, OVD_ERR_INVALID, "another client");
    assert_refused(job, tensors[JOB_Y].rank, -1, OVD_ERR_INVALID, "rank -1");
    assert_refused(job, tensors[JOB_Y].rank, 9, OVD_ERR_INVALID, "rank 9");
    assert_refused(job, tensors[JOB_Y].sizes, NULL, OVD_ERR_INVALID, "'y' has no sizes");

    assert_true(job_is_untouched(&job));
    assert_runs_right(&job);
    ovd_close(other);
}

static void test_passes_on_the_daemons_refusals(void **state)
{
    struct fixture *fixture = *state;
    struct job job;

    job_create(&job, fixture->client);
    assert_refused(job, request.op, "rms_nrom", OVD_ERR_NOT_FOUND, "rms_nrom");
    assert_refused(job, request.device, "gpu9", OVD_ERR_NOT_FOUND, "gpu9");
    assert_refused(job, eps.name, "epsilon", OVD_ERR_INVALID, "epsilon");
    assert_refused(job, tensors[JOB_Y].offset, 1 << 20, OVD_ERR_INVALID, "'y'");
    assert_refused(job, tensors[JOB_Y].dtype, OVD_F16, OVD_ERR_INVALID, "'y'");
    assert_refused(job, tensors[JOB_X].dtype, 99, OVD_ERR_INVALID, "'x'");
    assert_refused(job, sizes[0], -1, OVD_ERR_INVALID, "'x'");
    assert_true(job_is_untouched(&job));
    assert_runs_right(&job);
}

static void test_takes_structs_from_a_newer_header(void **state)
{
    struct fixture *fixture = *state;
    struct job job;

    job_create(&job, fixture->client);
    struct {
        struct ovd_request known;
        uint64_t added;
    } request = {job.request, 0};
    struct {
        struct ovd_result known;
        uint64_t added;
    } result = {{.size = sizeof result}, 7};

    request.known.size = sizeof request;
    assert_ok(ovd_run(job.client, &request.known, PATIENT_MS, &result.known));
    assert_true(job_is_right(&job));
    assert_int_equal(result.known.size, sizeof result);
    assert_int_equal(result.added, 0);

    request.added = 1;
    assert_fails(ovd_run(job.client, &request.known, PATIENT_MS, NULL), OVD_ERR_UNSUPPORTED,
                 "lacks");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(test_reports_what_served),
        spinning_test(test_reports_a_fallback),
        fixture_test(test_sends_strides),
        fixture_test(test_refuses_what_it_cannot_send),
        fixture_test(test_passes_on_the_daemons_refusals),
        fixture_test(test_takes_structs_from_a_newer_header),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
