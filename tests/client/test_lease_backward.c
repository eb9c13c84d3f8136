/* rms_norm_backward through ovd_dispatch. Even with no rows, it has outputs to write. */
#include "tests/client/operator.h"
#include "tests/client/place.h"

enum { ROWS = 4096, COLUMNS = 8 };

struct data {
    float dy[ROWS][COLUMNS], x[ROWS][COLUMNS], rstd[ROWS];
    float dx[ROWS][COLUMNS], dweight[COLUMNS], dbias[COLUMNS];
};

static void *allocate(void *context, int tensor, uint64_t bytes)
{
    (void)context, (void)tensor;
    return place_allocate(bytes);
}

/* The normalised x is 1 throughout, so dx is rstd * (dy - mean(dy)). Every sum is exact. */
static void fill(struct data *data)
{
    memset(data, 0xff, sizeof *data);
    for (int row = 0; row < ROWS; row++) {
        data->rstd[row] = 0.5F;
        for (int i = 0; i < COLUMNS; i++) {
            data->dy[row][i] = (float)i;
            data->x[row][i] = 2;
        }
    }
}

static void compute(struct data *data, int64_t rows)
{
    for (int i = 0; i < COLUMNS; i++) {
        for (int row = 0; row < rows; row++)
            data->dx[row][i] = 0.5F * ((float)i - 3.5F);
        data->dweight[i] = data->dbias[i] = (float)(rows * i);
    }
}

/* With no rows, the empty tensors have no address, as PyTorch's have none. */
static int64_t assert_right(const struct fixture *fixture, struct data *memory, int64_t rows)
{
    static struct data expected, got;
    const int64_t sizes[] = {rows, COLUMNS};
    const struct ovd_view views[] = {
        {"dy", rows ? memory->dy : NULL, OVD_F32, 2, sizes},
        {"x", rows ? memory->x : NULL, OVD_F32, 2, sizes},
        {"rstd", rows ? memory->rstd : NULL, OVD_F32, 1, sizes},
        {"dx", rows ? memory->dx : NULL, OVD_F32, 2, sizes},
        {"dweight", memory->dweight, OVD_F32, 1, sizes + 1},
        {"dbias", memory->dbias, OVD_F32, 1, sizes + 1},
    };
    struct ovd_call call = {sizeof call,
                            "rms_norm_backward",
                            views,
                            sizeof views / sizeof *views,
                            .gpu = place_gpu(),
                            place_new_stream(),
                            allocate,
                            .flags = OVD_CALL_WAIT | OVD_CALL_OR_REFERENCE};
    struct ovd_call_result result = {.size = sizeof result};

    fill(&expected);
    assert_true(place_put(memory, &expected, sizeof expected, call.stream));
    assert_ok(ovd_dispatch(fixture->client, &call, PATIENT_MS, &result));
    assert_true(place_get(&got, memory, sizeof got, call.stream));
    compute(&expected, rows);
    assert_memory_equal(&got, &expected, sizeof got);
    return result.route;
}

static void test_with_a_daemon(void **state)
{
    struct data *memory = place_allocate(sizeof *memory);

    operator_set_policy(*state, "use: auto");
    assert_int_equal(assert_right(*state, memory, 0), OVD_REFERENCE);
    assert_int_equal(assert_right(*state, memory, ROWS),
                     place_is_gpu() ? OVD_LEASED : OVD_REFERENCE);
    assert_int_equal(assert_right(*state, memory, 0), OVD_REFERENCE);
}

static void test_with_no_daemon(void **state)
{
    struct data *memory = place_allocate(sizeof *memory);

    fixture_kill(*state);
    assert_int_equal(assert_right(*state, memory, 0), OVD_REFERENCE);
    assert_int_equal(assert_right(*state, memory, ROWS), OVD_REFERENCE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_with_a_daemon),
        lease_test(test_with_no_daemon),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
