#include "tests/client/gemm.h"

#include <stdlib.h>

static void *allocate(void *context, int tensor, uint64_t bytes)
{
    (void)context, (void)tensor;
    return place_allocate(bytes);
}

void gemm_job_init(struct gemm_job *gemm, ovd_client *client, bool masked)
{
    static const int64_t A[] = {GEMM_GROUPS, GEMM_ROWS, GEMM_DEPTH};
    static const int64_t B[] = {GEMM_GROUPS, GEMM_DEPTH, GEMM_COLUMNS};
    static const int64_t OUT[] = {GEMM_GROUPS, GEMM_ROWS, GEMM_COLUMNS};
    static const int64_t FLAT_A[] = {GEMM_GROUPS * GEMM_ROWS, GEMM_DEPTH};
    static const int64_t FLAT_OUT[] = {GEMM_GROUPS * GEMM_ROWS, GEMM_COLUMNS};
    static const struct ovd_scalar ACCUMULATE = {"accumulate", 1};
    struct gemm_data *memory = place_allocate(sizeof *memory);

    *gemm = (struct gemm_job){
        .client = client,
        .masked = masked,
        .memory = memory,
        .views = {{"a", memory->a, OVD_F32, 2 + masked, masked ? A : FLAT_A},
                  {"b", memory->b, OVD_F32, 3, B},
                  {masked ? "counts" : "offs", memory->bounds, OVD_I32, 1, B},
                  {"out", memory->out, OVD_F32, 2 + masked, masked ? OUT : FLAT_OUT}},
        .call = {sizeof gemm->call, "grouped_gemm", gemm->views, GEMM_VIEWS, &ACCUMULATE, !masked,
                 place_gpu(), place_new_stream(), allocate},
        .result = {.size = sizeof gemm->result},
    };
}

static void fill(struct gemm_data *data, int32_t first_bound)
{
    static unsigned seed;
    float values[offsetof(struct gemm_data, bounds) / sizeof(float)];

    for (size_t i = 0; i < sizeof values / sizeof *values; i++)
        values[i] = (float)(rand_r(&seed) % 9 + 1);
    memcpy(data, values, sizeof values);
    data->bounds[0] = first_bound;
    data->bounds[1] = GEMM_ROWS - 1;
}

/* The row's group, or -1 for a row that the op leaves unchanged. */
static int group_of(const struct gemm_data *data, bool masked, int row)
{
    if (masked)
        return row % GEMM_ROWS < data->bounds[row / GEMM_ROWS] ? row / GEMM_ROWS : -1;
    return row < data->bounds[0] ? 0 : row < data->bounds[1] ? 1 : -1;
}

static void compute(struct gemm_data *data, bool masked)
{
    for (int row = 0; row < GEMM_GROUPS * GEMM_ROWS; row++) {
        int group = group_of(data, masked, row);

        for (int column = 0; group >= 0 && column < GEMM_COLUMNS; column++) {
            float sum = masked ? 0 : data->out[row][column];

            for (int i = 0; i < GEMM_DEPTH; i++)
                sum += data->a[row][i] * data->b[group][i][column];
            data->out[row][column] = sum;
        }
    }
}

void gemm_job_assert_right(struct gemm_job *gemm, int32_t first_bound, enum ovd_route route)
{
    struct gemm_data expected, got;

    fill(&expected, first_bound);
    assert_true(place_put(gemm->memory, &expected, sizeof expected, gemm->call.stream));
    assert_ok(ovd_dispatch(gemm->client, &gemm->call, PATIENT_MS, &gemm->result));
    if (gemm->result.route != route)
        fail_msg("took route %d, for %s", (int)gemm->result.route, gemm->result.detail);
    assert_true(place_get(&got, gemm->memory, sizeof got, gemm->call.stream));
    compute(&expected, gemm->masked);
    assert_memory_equal(&got, &expected, sizeof got);
}
