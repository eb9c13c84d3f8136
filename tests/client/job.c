#include "tests/client/job.h"

#include <math.h>
#include <stdlib.h>

#include "base/text.h"

#define SPOILT (-12345.0F)

void job_init(struct job *job, ovd_client *client, ovd_buffer *buffer, struct job_data *data)
{
    int64_t *sizes = job->sizes;

    *job = (struct job){
        .client = client,
        .buffer = buffer,
        .data = data,
        .sizes = {JOB_MAX_ROWS, JOB_COLUMNS},
        .tensors = {{"x", buffer, offsetof(struct job_data, x), OVD_F32, 2, sizes},
                    {"weight", buffer, offsetof(struct job_data, weight), OVD_F32, 1, sizes + 1},
                    {"y", buffer, offsetof(struct job_data, y), OVD_F32, 2, sizes},
                    {"rstd", buffer, offsetof(struct job_data, rstd), OVD_F32, 1, sizes}},
        .eps = {"eps", 0.25}, /* large, so that a request which lost it gives wrong results */
        .request = {sizeof job->request, "rms_norm", job->tensors, JOB_TENSORS, &job->eps, 1},
        .result = {.size = sizeof job->result},
    };
    job_fill(job, 1);
}

void job_create(struct job *job, ovd_client *client)
{
    ovd_buffer *buffer;
    void *memory;

    assert_ok(ovd_buffer_create_host(client, sizeof *job->data, PATIENT_MS, &buffer));
    assert_ok(ovd_buffer_map(buffer, &memory));
    job_init(job, client, buffer, memory);
}

void job_spoil_outputs(struct job *job)
{
    for (int row = 0; row < JOB_MAX_ROWS; row++) {
        job->data->rstd[row] = SPOILT;
        for (int i = 0; i < JOB_COLUMNS; i++)
            job->data->y[row][i] = SPOILT;
    }
}

void job_fill(struct job *job, unsigned seed)
{
    for (int i = 0; i < JOB_COLUMNS; i++) {
        job->data->weight[i] = (float)(rand_r(&seed) % 100 + 50) / 100;
        for (int row = 0; row < JOB_MAX_ROWS; row++)
            job->data->x[row][i] = (float)((rand_r(&seed) % 200 - 100) * (row + 1)) / 100;
    }
    job_spoil_outputs(job);
}

void job_make_spin(struct job *job)
{
    job->data->x[0][0] = 1e6F;
}

static bool is_close(double value, double exact)
{
    return fabs(value - exact) <= 1e-5 * fabs(exact);
}

bool job_is_right(const struct job *job)
{
    const struct job_data *data = job->data;
    bool right = true;

    for (int row = 0; row < job->sizes[0]; row++) {
        double squares = 0;

        for (int i = 0; i < JOB_COLUMNS; i++)
            squares += (double)data->x[row][i] * data->x[row][i];
        double rstd = 1 / sqrt(squares / JOB_COLUMNS + job->eps.value);
        right &= is_close(data->rstd[row], rstd);
        for (int i = 0; i < JOB_COLUMNS; i++)
            right &= is_close(data->y[row][i], data->x[row][i] * rstd * data->weight[i]);
    }
    return right;
}

bool job_is_untouched(const struct job *job)
{
    for (int row = 0; row < JOB_MAX_ROWS; row++)
        for (int i = 0; i < JOB_COLUMNS; i++)
            if (job->data->y[row][i] != SPOILT || job->data->rstd[row] != SPOILT)
                return false;
    return true;
}

int job_run(struct job *job, int timeout_ms)
{
    return ovd_run(job->client, &job->request, timeout_ms, &job->result);
}

bool job_runs_right(struct job *job, unsigned seed)
{
    job_fill(job, seed);
    return !job_run(job, PATIENT_MS) && job_is_right(job);
}

static void *run_in_background(void *context)
{
    struct job *job = context;

    job->rc = job_run(job, job->timeout_ms);
    text_copy(job->error, sizeof job->error, ovd_last_error());
    job->done = true;
    return NULL;
}

void job_start(struct job *job, int timeout_ms)
{
    job->timeout_ms = timeout_ms;
    job->done = false;
    assert_int_equal(pthread_create(&job->thread, NULL, run_in_background, job), 0);
}

int job_join(struct job *job)
{
    assert_int_equal(pthread_join(job->thread, NULL), 0);
    return job->rc;
}
