/* An f32 rms_norm request with all its tensors in one buffer, and the check of its outputs. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "tests/client/fixture.h"

#define JOB_COLUMNS 64
#define JOB_MAX_ROWS 8

struct job_data {
    float x[JOB_MAX_ROWS][JOB_COLUMNS];
    float weight[JOB_COLUMNS];
    float y[JOB_MAX_ROWS][JOB_COLUMNS];
    float rstd[JOB_MAX_ROWS];
};

enum { JOB_X, JOB_WEIGHT, JOB_Y, JOB_RSTD, JOB_TENSORS };

/* It points into itself, so it must not be moved. */
struct job {
    ovd_client *client;
    ovd_buffer *buffer;
    struct job_data *data;
    int64_t sizes[2];
    struct ovd_tensor tensors[JOB_TENSORS];
    struct ovd_scalar eps;
    struct ovd_request request;
    struct ovd_result result;

    pthread_t thread;
    int timeout_ms, rc;
    atomic_bool done;
    char error[1024];
};

/* Each sets up a job, and fills its inputs. `data` is the buffer's memory, or a copy of it. */
void job_init(struct job *job, ovd_client *client, ovd_buffer *buffer, struct job_data *data);
void job_create(struct job *job, ovd_client *client);

/* New inputs, and outputs that are surely wrong. */
void job_fill(struct job *job, unsigned seed);
void job_spoil_outputs(struct job *job);

/* Writes the input value that makes the override of fixture_setup_spinning spin. */
void job_make_spin(struct job *job);

/* These four make no assertion, so any thread or child may call them. */
bool job_is_right(const struct job *job);
bool job_is_untouched(const struct job *job);
int job_run(struct job *job, int timeout_ms);
bool job_runs_right(struct job *job, unsigned seed);

#define assert_runs_right(job)               \
    do {                                     \
        job_spoil_outputs(job);              \
        assert_ok(job_run(job, PATIENT_MS)); \
        assert_true(job_is_right(job));      \
    } while (0)

/* job_run on a thread of its own. After job_join, `error` has that thread's last error. */
void job_start(struct job *job, int timeout_ms);
int job_join(struct job *job);
