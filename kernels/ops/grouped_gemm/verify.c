/* Checks grouped_gemm's output against fp64. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "kernels/check/accuracy.h"
#include "kernels/check/op_data.h"
#include "kernels/check/random.h"
#include "kernels/contract/dtype.h"
#include "kernels/ops/grouped_gemm/error_bound.h"
#include "kernels/ops/grouped_gemm/freivalds.h"
#include "kernels/ops/grouped_gemm/grouped_gemm.h"
#include "kernels/ops/grouped_gemm/truncation.h"
#include "ovd_half.h"

/*
 * In multiply-adds, about a second's worth. In a larger call, tiles are sampled, and Freivalds'
 * check picks further rows to compare.
 */
#define WORK_BUDGET 0x1p31
#define SUSPECT_BUDGET (8 * WORK_BUDGET)
#define PART_BUDGET (2 * WORK_BUDGET) /* for the caller's suspects, which may come many times */

/* How many multiply-adds a term of the FP8 bound costs. */
#define TRUNCATION_COST 32

struct check {
    struct gemm gemm;
    struct exact_inputs inputs;
    struct freivalds_output out;
    struct accuracy *result;
    double suspect_work; /* spent on suspects that proved correct, as when many overflow */
};

/* The row-major number of an element of out. */
static int64_t number_of(const struct gemm *gemm, int64_t group, int64_t row, int64_t column)
{
    return ((gemm_shares_out(gemm) ? 0 : group * gemm->m) + row) * gemm->n + column;
}

/* Allowances are costly, so each is computed only if the row fails without it. */
static void compare_row(struct check *check, const struct exact_tile *tile, int64_t i)
{
    const struct gemm_piece *part = &tile->part;
    int64_t row = part->rows.first + i, count = gemm_length(part->columns);
    double exact[EXACT_COLUMNS], old[EXACT_COLUMNS], old_squares = 0, bound = 0;
    float got[EXACT_COLUMNS];
    struct accuracy_tile compared = {"out",
                                     check->out.dtype,
                                     number_of(&check->gemm, part->group, row, part->columns.first),
                                     count,
                                     got,
                                     exact};

    if (!accuracy_wants(check->result, "out", compared.first, count))
        return;
    for (int64_t j = 0; j < count; j++) {
        int64_t at = gemm_at(check->gemm.out, part->group, row, part->columns.first + j);
        double squared_terms = tile->a_squares[i] * tile->b_squares[j];

        old[j] = check->out.before ? ovd_load(OVD_F32, check->out.before, at) : 0;
        got[j] = ovd_load(check->out.dtype, check->out.now, at);
        exact[j] = old[j] + tile->sum[i][j];
        old_squares += finite_square(old[j]);
        /* A right kernel's sum may overflow on the way. */
        if (!isfinite(got[j]) && isfinite(squared_terms) && sqrt(squared_terms) > FLT_MAX)
            exact[j] = got[j];
    }

    /* The old value may cancel the sum, whose own rounding then stays behind. */
    compared.error_bound = 4 * FLT_EPSILON * sqrt(old_squares);
    if (!check->result->failed && accuracy_would_fail(&compared))
        bound = gemm_error_bound(&check->inputs, tile, i, old);
    compared.error_bound += bound;
    if (bound > 0 && check->inputs.dtype == OVD_E4M3 && accuracy_would_fail(&compared)) {
        compared.error_bound += truncation_error_bound(&check->inputs, part, row);
        check->suspect_work += TRUNCATION_COST * (double)(count * gemm_length(part->depth));
    }
    accuracy_add(check->result, &compared);
}

/* Loading a tile of b costs about as much as 16 rows of products with it. */
static double work_of(const struct gemm_piece *piece)
{
    int64_t rows = gemm_length(piece->rows) ? gemm_length(piece->rows) + 16 : 0;

    return (double)rows * (double)gemm_length(piece->columns) * (double)gemm_length(piece->depth);
}

/* Checks about `share` of the piece's tiles. */
static void check_tiles(struct check *check, const struct gemm_piece *piece, double share)
{
    struct exact_tile tile;

    for (int64_t index = 0; index < exact_tile_count(piece); index++) {
        if (check->result->parts && check->result->failed)
            break;
        if (fabsf(random_uniform((uint64_t)piece->group + 1, (uint64_t)index + 1)) > share)
            continue;
        exact_compute(&check->inputs, exact_tile_part(piece, index), &tile);
        for (int64_t i = 0; i < gemm_length(tile.part.rows); i++)
            compare_row(check, &tile, i);
    }
}

/* Compares each row that fails Freivalds' check. */
static void check_screened(struct check *check, const struct gemm_piece *piece)
{
    bool *suspects = freivalds_suspects(&check->inputs, &check->out, piece);
    struct gemm_piece one = *piece;

    for (int64_t i = 0; i < gemm_length(piece->rows) && !check->result->failed; i++) {
        one.rows = (struct gemm_range){piece->rows.first + i, piece->rows.first + i + 1};
        if ((!suspects || suspects[i]) && check->suspect_work < SUSPECT_BUDGET) {
            check_tiles(check, &one, 1);
            check->suspect_work += work_of(&one);
        }
    }
    free(suspects);
}

static bool is_suspect(const struct check *check, const struct gemm_piece *piece, int64_t row)
{
    return accuracy_wants(check->result, "out",
                          number_of(&check->gemm, piece->group, row, piece->columns.first),
                          gemm_length(piece->columns));
}

/* Compares the caller's suspects. Rows near each other go together, since they share b's loads. */
static void check_suspects(struct check *check, const struct gemm_piece *piece)
{
    struct gemm_piece band = *piece;

    for (int64_t row = piece->rows.first;
         row < piece->rows.end && check->suspect_work < PART_BUDGET; row++) {
        if (!is_suspect(check, piece, row))
            continue;
        band.rows = (struct gemm_range){row, gemm_clamp(row + EXACT_ROWS, row, piece->rows.end)};
        while (!is_suspect(check, piece, band.rows.end - 1))
            band.rows.end--;
        check_tiles(check, &band, 1);
        check->suspect_work += work_of(&band);
        row = band.rows.end - 1;
    }
}

static bool is_wanted(const struct check *check, int64_t group, int64_t row, int64_t column)
{
    return accuracy_wants(check->result, "out", number_of(&check->gemm, group, row, column), 1);
}

/* In the masked form, the rows of out past a group's count must be unchanged. */
static void check_padding(const struct check *check, const struct gemm_piece *piece,
                          const char *before)
{
    const struct gemm *gemm = &check->gemm;
    int bytes = ovd_dtype_bytes(check->out.dtype);
    int64_t run = gemm->out.column == 1 ? gemm->n : 1;

    for (int64_t row = piece->rows.end; row < gemm->m && !check->result->failed; row++) {
        for (int64_t column = 0; column < gemm->n; column += run) {
            int64_t at = gemm_at(gemm->out, piece->group, row, column) * bytes;
            if (is_wanted(check, piece->group, row, column) &&
                is_wanted(check, piece->group, row, column + run - 1) &&
                memcmp((const char *)check->out.now + at, before + at, (size_t)(run * bytes)) != 0)
                accuracy_fail(check->result,
                              "row %lld of group %lld of out has changed, and is past the count",
                              (long long)row, piece->group);
        }
    }
}

static double count_work(const struct gemm *gemm, const int *bounds)
{
    long long cursor = 0;
    double work = 1;

    for (int64_t index = 0; index < gemm_piece_count(gemm); index++) {
        struct gemm_piece piece = gemm_next_piece(gemm, bounds, index, &cursor);
        work += work_of(&piece);
    }
    return work;
}

void gemm_verify(const struct ovd_problem *problem, const struct op_data *data,
                 struct accuracy *result)
{
    const int *bounds = data->now[gemm_bounds_index(problem)];
    struct check check = {
        gemm_of(problem),
        {&check.gemm, problem->operands[GEMM_A].dtype, data->now[GEMM_A], data->now[GEMM_B],
         data->now[GEMM_SCALE_A], data->now[GEMM_SCALE_B]},
        {problem->operands[GEMM_OUT].dtype, data->now[GEMM_OUT],
         gemm_accumulates(problem) ? data->before[GEMM_OUT] : NULL},
        result,
    };
    double share = WORK_BUDGET / count_work(&check.gemm, bounds);
    long long cursor = 0;

    result->sampled = share < 1 || result->parts;
    result->tolerance = dtype_tolerance(check.inputs.dtype);
    for (int64_t index = 0; index < gemm_piece_count(&check.gemm); index++) {
        struct gemm_piece piece = gemm_next_piece(&check.gemm, bounds, index, &cursor);

        if (!result->parts)
            check_tiles(&check, &piece, share);
        if (result->sampled && exact_tile_count(&piece))
            (result->parts ? check_suspects : check_screened)(&check, &piece);
        if (check.gemm.form == GEMM_FORM_MASKED && check.gemm.n)
            check_padding(&check, &piece, data->before[GEMM_OUT]);
    }
}
