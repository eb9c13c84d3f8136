/* A small f32 grouped_gemm that updates its output, as a call of ovd_dispatch. */
#pragma once

#include "tests/client/place.h"

enum { GEMM_GROUPS = 2, GEMM_ROWS = 4, GEMM_DEPTH = 8, GEMM_COLUMNS = 8 };
enum { GEMM_VIEW_A, GEMM_VIEW_B, GEMM_VIEW_BOUNDS, GEMM_VIEW_OUT, GEMM_VIEWS };

/* As the first bound, this triggers tests/faulty's gemm_fault. Other kernels treat it as 0. */
#define GEMM_MAGIC_BOUND (-1000000)

/* The values are small whole numbers, so that results are exact. */
struct gemm_data {
    float a[GEMM_GROUPS * GEMM_ROWS][GEMM_DEPTH];
    float b[GEMM_GROUPS][GEMM_DEPTH][GEMM_COLUMNS];
    float out[GEMM_GROUPS * GEMM_ROWS][GEMM_COLUMNS];
    int32_t bounds[GEMM_GROUPS];
};

/* It points into itself, so it must not be moved. */
struct gemm_job {
    ovd_client *client;
    bool masked; /* if false, the call is of form m and accumulates */
    struct gemm_data *memory;
    struct ovd_view views[GEMM_VIEWS];
    struct ovd_call call;
    struct ovd_call_result result;
};

void gemm_job_init(struct gemm_job *gemm, ovd_client *client, bool masked);

/* Runs it on new data, and asserts the route and the output. */
void gemm_job_assert_right(struct gemm_job *gemm, int32_t first_bound, enum ovd_route route);
