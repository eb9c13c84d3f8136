/* In e4m3, grouped_gemm's check must pass sums of 14 bits, and still find one wrong scale. */
#include <math.h>

#include "gemm_sample.h"
#include "kernels/ops/grouped_gemm/freivalds.h"
#include "ovd_half.h"

#define INSTRUCTION 32

typedef double cut_fn(double);

static struct exact_inputs inputs_of(const struct gemm_sample *sample, const struct gemm *gemm)
{
    void *const *data = sample->data.now;

    return (struct exact_inputs){gemm,         OVD_E4M3,           data[GEMM_A],
                                 data[GEMM_B], data[GEMM_SCALE_A], data[GEMM_SCALE_B]};
}

static double term_of(const struct exact_inputs *in, const struct gemm_piece *piece, int64_t row,
                      int64_t column, int64_t k)
{
    if (k < piece->depth.first || k >= piece->depth.end)
        return 0;
    return ovd_load(OVD_E4M3, in->a, gemm_at(in->gemm->a, piece->group, row, k)) *
           ovd_load(OVD_E4M3, in->b, gemm_at(in->gemm->b, piece->group, k, column));
}

/* Adds as Hopper does: every value is cut to the 14 bits of the largest, and so is the result. */
static double add_in_14_bits(const double *values, int count, cut_fn *cut)
{
    double largest = 0, sum = 0;

    for (int i = 0; i < count; i++) {
        largest = fmax(largest, fabs(values[i]));
        sum += values[i];
    }
    if (largest == 0 || isnan(sum))
        return sum;

    double unit = ldexp(1, ilogb(largest) - 13);
    sum = 0;
    for (int i = 0; i < count; i++)
        sum += cut(values[i] / unit) * unit;
    unit = sum == 0 ? 1 : ldexp(1, ilogb(sum) - 13);
    return cut(sum / unit) * unit;
}

/* Its runs of 128 start on a 16-byte boundary, wherever the group does. */
static float dot(const struct exact_inputs *in, const struct gemm_piece *piece, int64_t row,
                 int64_t column, cut_fn *cut)
{
    float total = 0;

    for (int64_t run = piece->depth.first / 16 * 16;
         run < piece->depth.end && gemm_length(piece->depth); run += GEMM_SCALE_BLOCK) {
        double values[1 + INSTRUCTION] = {0};

        for (int64_t k = 0; k < GEMM_SCALE_BLOCK; k++) {
            values[1 + k % INSTRUCTION] = term_of(in, piece, row, column, run + k);
            if ((k + 1) % INSTRUCTION == 0)
                values[0] = add_in_14_bits(values, 1 + INSTRUCTION, cut);
        }
        total += (float)values[0] * ((float)exact_scale_a(in, piece->group, row, run) *
                                     (float)exact_scale_b(in, piece->group, run, column));
    }
    return total;
}

static void multiply(const struct gemm_sample *sample, cut_fn *cut)
{
    const struct ovd_problem *problem = &sample->call.problem;
    void *const *data = sample->data.now;
    struct gemm gemm = gemm_of(problem);
    struct exact_inputs in = inputs_of(sample, &gemm);
    long long cursor = 0;

    for (int64_t index = 0; index < gemm_piece_count(&gemm); index++) {
        struct gemm_piece piece =
            gemm_next_piece(&gemm, data[gemm_bounds_index(problem)], index, &cursor);

        for (int64_t i = piece.rows.first; i < piece.rows.end; i++) {
            for (int64_t j = piece.columns.first; j < piece.columns.end; j++)
                ovd_store(problem->operands[GEMM_OUT].dtype, data[GEMM_OUT],
                          gemm_at(gemm.out, piece.group, i, j), dot(&in, &piece, i, j, cut));
        }
    }
}

/* Whichever way the hardware cuts negative values. */
static void assert_both_cuts_pass(const struct gemm_sample *sample)
{
    for (int i = 0; i < 2; i++) {
        multiply(sample, i ? floor : trunc);
        assert_string_equal(gemm_sample_verify(sample).first_wrong, "");
    }
}

static void test_awkward_rows_pass(void **state)
{
    static const char *const FORMS[] = {"m", "m scaling=row", "k", "k scaling=row", "n", "masked"};
    char keys[SHAPE_TEXT_BYTES];

    (void)state;
    for (uint64_t seed = 0; seed < 24; seed++) {
        /* With one column, each sum must pass by itself, however much it cancels. */
        snprintf(keys, sizeof keys, "form=%s dtype=e4m3 groups=4 m=50 n=%d k=700 b_layout=column",
                 FORMS[seed % 6], seed < 6 ? 20 : 1);
        struct gemm_sample sample = gemm_sample_in(1, keys, seed);

        assert_both_cuts_pass(&sample);
        gemm_sample_free(&sample);
    }
}

/* Two large terms cancel, and all those between them are too small to be kept. */
static void fill_with_lost_terms(const struct gemm_sample *sample, int64_t first, int64_t last)
{
    uint8_t *a = sample->data.now[GEMM_A], *b = sample->data.now[GEMM_B];

    memset(a, 0, 1024);
    memset(a + first, ovd_to_e4m3(3.75F), (size_t)(last - first));
    memset(b, ovd_to_e4m3(3.75F), 1024);
    a[first] = b[first] = b[last] = ovd_to_e4m3(448);
    a[last] = ovd_to_e4m3(-448);
}

static void test_a_sum_that_is_all_lost_passes(void **state)
{
    struct gemm_sample sample = gemm_sample(
        "form=k dtype=e4m3 scaling=row groups=1 m=1 n=1 k=1024 b_layout=column out_dtype=f32", 1);

    (void)state;
    fill_with_lost_terms(&sample, 128, 255);
    multiply(&sample, trunc);
    assert_true(*(float *)sample.data.now[GEMM_OUT] == 0);
    assert_both_cuts_pass(&sample);
    gemm_sample_free(&sample);
}

/* The group starts at 15, so the kernel's run from 128 lies across two of the check's. */
static void test_runs_may_start_before_their_group(void **state)
{
    struct gemm_sample sample = gemm_sample(
        "form=k dtype=e4m3 scaling=row groups=2 m=1 n=1 k=1024 b_layout=column out_dtype=f32", 1);

    (void)state;
    memcpy(sample.data.now[GEMM_OFFS], (int[]){15, 1024}, 2 * sizeof(int));
    for (int i = GEMM_SCALE_A; i <= GEMM_SCALE_B; i++)
        memcpy(sample.data.now[i], (float[]){1, 1}, 2 * sizeof(float));
    fill_with_lost_terms(&sample, 140, 300);
    assert_both_cuts_pass(&sample);
    gemm_sample_free(&sample);
}

static void test_one_wrong_scale_among_56_fails(void **state)
{
    struct gemm_sample sample =
        gemm_sample("form=batched dtype=e4m3 groups=1 m=2 n=64 k=7168 b_layout=column", 0);

    (void)state;
    assert_both_cuts_pass(&sample);
    for (int operand = GEMM_SCALE_A; operand <= GEMM_SCALE_B; operand++) {
        float *scale = (float *)sample.data.now[operand] + 55, right = *scale;

        *scale += 0.08F;
        multiply(&sample, trunc);
        *scale = right;
        assert_true(gemm_sample_verify(&sample).failed);
    }
    gemm_sample_free(&sample);
}

static void test_the_screen_takes_the_scales(void **state)
{
    struct gemm_sample sample =
        gemm_sample("form=batched dtype=e4m3 groups=1 m=40 n=200 k=300 out_dtype=f32", 0);
    void *const *data = sample.data.now;
    struct gemm gemm = gemm_of(&sample.call.problem);
    struct exact_inputs in = inputs_of(&sample, &gemm);
    struct gemm_piece piece = {0, {0, gemm.m}, {0, gemm.n}, {0, gemm.k}};

    (void)state;
    multiply(&sample, trunc);
    ((float *)data[GEMM_SCALE_A])[17 * 3 + 2] += 1;

    bool *suspects =
        freivalds_suspects(&in, &(struct freivalds_output){OVD_F32, data[GEMM_OUT]}, &piece);
    for (int row = 0; row < 40; row++)
        assert_int_equal(suspects[row], row == 17);
    free(suspects);
    gemm_sample_free(&sample);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_awkward_rows_pass),
        cmocka_unit_test(test_a_sum_that_is_all_lost_passes),
        cmocka_unit_test(test_runs_may_start_before_their_group),
        cmocka_unit_test(test_one_wrong_scale_among_56_fails),
        cmocka_unit_test(test_the_screen_takes_the_scales),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
