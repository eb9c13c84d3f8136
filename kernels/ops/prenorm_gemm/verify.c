/*
 * Checks prenorm_gemm's outputs against fp64. In a large call, out is compared only on a sample of
 * rows and on suspects. Freivalds' check finds the suspects: with a vector v of random signs, out·v
 * must be close to a·(bᵀv).
 */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "kernels/check/accuracy.h"
#include "kernels/check/op_data.h"
#include "kernels/check/random.h"
#include "kernels/check/sum_error.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/layout.h"
#include "kernels/ops/prenorm_gemm/error_bound.h"
#include "ovd_half.h"

/* In multiply-adds. The second is for suspects that prove correct, as when many overflow. */
#define WORK_BUDGET 0x1p28
#define SUSPECT_BUDGET 0x1p34

/* A multiple of the tolerance. Truncating to TF32 then flags about one correct row in a million. */
#define FREIVALDS_THRESHOLD 2

struct check {
    struct prenorm_tensor a, b, out, sqr_sum;
    int64_t m, n, k;
    struct accuracy *result;
};

static float stored(struct prenorm_tensor output, int64_t row, int64_t column)
{
    return ovd_load(OVD_F32, output.data, prenorm_at(output, row, column));
}

static double squares_error(const struct check *check, int64_t row)
{
    struct square_sum sum = {0};

    for (int64_t i = 0; i < check->k; i++)
        square_sum_add(&sum, ovd_load(OVD_BF16, check->a.data, prenorm_at(check->a, row, i)));
    return sum_terms_exact(&sum.terms) ? 0 : fmax(square_sum_error(&sum), prenorm_drift(check->k));
}

static void compare_squares(const struct check *check, int64_t row)
{
    double exact = prenorm_exact_squares(check->a, row);
    float got = stored(check->sqr_sum, row, 0);
    /* Each square that is subnormal may be flushed. */
    struct accuracy_tile compared = {
        "sqr_sum", OVD_F32, row, 1, &got, &exact, .error_bound = FLT_MIN * (double)check->k};

    if (isinf(got) && exact * (1 + prenorm_drift(check->k)) > FLT_MAX)
        return;
    if (isfinite(exact) && accuracy_would_fail(&compared))
        compared.error_bound += exact * squares_error(check, row);
    accuracy_add(check->result, &compared);
}

/* Allowances are costly, so each is computed only if the tile fails without it. */
static void compare_tile(const struct check *check, struct prenorm_tile tile)
{
    double exact[PRENORM_TILE], rounded_squares = 0, bound_squares = 0;
    float got[PRENORM_TILE];
    bool rounds[PRENORM_TILE] = {0};
    struct accuracy_tile compared = {"out",      OVD_F32, tile.row * check->n + tile.column,
                                     tile.count, got,     exact};

    prenorm_exact_products(check->a, check->b, tile, exact);
    for (int64_t j = 0; j < tile.count; j++)
        got[j] = stored(check->out, tile.row, tile.column + j);

    bool fails = !check->result->failed && accuracy_would_fail(&compared);
    for (int64_t j = 0; fails && j < tile.count; j++) {
        rounds[j] =
            isfinite(exact[j]) && !prenorm_is_exact(check->a, check->b, tile.row, tile.column + j);
        rounded_squares += rounds[j] ? exact[j] * exact[j] : 0;
    }
    compared.error_bound = dtype_tolerance(PRENORM_LIKE_TF32) * sqrt(rounded_squares);

    fails = fails && accuracy_would_fail(&compared);
    for (int64_t j = 0; fails && j < tile.count; j++) {
        double error_bound =
            rounds[j] ? prenorm_error_bound(check->a, check->b, tile.row, tile.column + j) : 0;

        if (isfinite(error_bound))
            bound_squares += error_bound * error_bound;
        else
            exact[j] = got[j];
    }
    compared.error_bound += sqrt(bound_squares);
    accuracy_add(check->result, &compared);
}

static void compare_row(const struct check *check, int64_t row)
{
    for (int64_t column = 0; column < check->n; column += PRENORM_TILE)
        compare_tile(check, prenorm_tile_at(row, column, check->n));
}

static float sign_of(int64_t column)
{
    return copysignf(1, random_uniform(1, (uint64_t)column));
}

/* bᵀv, which the caller frees. NULL if memory is short. */
static float *fold_b(const struct check *check)
{
    float *folded = calloc((size_t)check->k, sizeof *folded);

    for (int64_t j = 0; folded && j < check->n; j++) {
        float sign = sign_of(j);
        for (int64_t i = 0; i < check->k; i++)
            folded[i] += sign * ovd_load(OVD_F32, check->b.data, prenorm_at(check->b, j, i));
    }
    return folded;
}

/* In a row that should have a NaN or an infinity, this checks only that there is one. */
static bool fails_freivalds(const struct check *check, struct prenorm_tensor folded, int64_t row)
{
    double expected, got = 0, squares = 0;

    prenorm_exact_products(check->a, folded, prenorm_tile_at(row, 0, 1), &expected);
    for (int64_t j = 0; j < check->n; j++) {
        double value = stored(check->out, row, j);
        got += sign_of(j) * value;
        squares += value * value;
    }
    if (!isfinite(expected) || !isfinite(got))
        return isfinite(expected) || isfinite(got);
    return fabs(got - expected) >
           FREIVALDS_THRESHOLD * dtype_tolerance(PRENORM_LIKE_TF32) * sqrt(squares);
}

static void compare_some_rows(const struct check *check, double share)
{
    struct ovd_layout one_row = layout_contiguous(2, (long long[]){1, check->k});
    struct prenorm_tensor folded = {fold_b(check), &one_row};
    double suspect_work = 0;

    for (int64_t row = 0; row < check->m; row++) {
        if (row == check->m - 1 || fabsf(random_uniform(2, (uint64_t)row)) < share) {
            compare_row(check, row);
        } else if (!check->result->failed && suspect_work < SUSPECT_BUDGET &&
                   (!folded.data || fails_freivalds(check, folded, row))) {
            compare_row(check, row);
            suspect_work += (double)check->n * (double)check->k;
        }
    }
    free(folded.data);
}

/* For when the caller has compared both outputs with the reference's. */
static void compare_suspects(const struct check *check)
{
    double work = 0;

    for (int64_t row = 0; row < check->m && !check->result->failed; row++) {
        if (work < SUSPECT_BUDGET &&
            accuracy_wants(check->result, "out", row * check->n, check->n)) {
            compare_row(check, row);
            work += (double)check->n * (double)check->k;
        }
        if (accuracy_wants(check->result, "sqr_sum", row, 1))
            compare_squares(check, row);
    }
}

void prenorm_gemm_verify(const struct ovd_problem *problem, const struct op_data *data,
                         struct accuracy *result)
{
    struct prenorm_tensor tensors[PRENORM_OPERANDS];

    for (int i = 0; i < PRENORM_OPERANDS; i++)
        tensors[i] = (struct prenorm_tensor){data->now[i], &problem->operands[i].layout};

    struct check check = {
        .a = tensors[PRENORM_A],
        .b = tensors[PRENORM_B],
        .out = tensors[PRENORM_OUT],
        .sqr_sum = tensors[PRENORM_SQR_SUM],
        .m = tensors[PRENORM_A].layout->size[0],
        .n = tensors[PRENORM_B].layout->size[0],
        .k = tensors[PRENORM_A].layout->size[1],
        .result = result,
    };
    double work = (double)check.m * (double)check.n * (double)check.k;

    result->tolerance = dtype_tolerance(PRENORM_LIKE_TF32);
    result->sampled = work > WORK_BUDGET;
    if (result->parts) {
        compare_suspects(&check);
        return;
    }
    if (result->sampled)
        compare_some_rows(&check, WORK_BUDGET / work);
    for (int64_t row = 0; row < check.m; row++) {
        if (!result->sampled)
            compare_row(&check, row);
        compare_squares(&check, row);
    }
}
