/* Inputs for grouped_gemm, and how far correct kernels differ on them. */
#include <float.h>
#include <math.h>

#include "kernels/check/random.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/layout.h"
#include "kernels/ops/grouped_gemm/group_patterns.h"
#include "kernels/ops/grouped_gemm/grouped_gemm.h"

/* Among integers, a scale is 1, 2 or 4 units. An old value in out has more bits than f16. */
#define SCALE_LEVELS 3
#define OLD_LEVELS 8191

/* Each block of NaNs takes a launch, so a trial gives them to only about this many groups. */
#define MAX_POISONED_GROUPS 8

/* A row of out with fewer elements may well cancel in all of them. */
#define FEW_COLUMNS 16

static bool is_column_major(const struct ovd_layout *layout)
{
    long long last = layout->rank - 1;

    return layout->stride[last - 1] && layout->stride[last - 1] < layout->stride[last];
}

/* Transposes a column-major operand, as filling in order of address is many times faster. */
static struct ovd_operand by_address(struct ovd_operand operand)
{
    if (is_column_major(&operand.layout))
        operand.layout = layout_transposed(&operand.layout);
    return operand;
}

/* The powers of two that the integers of a, of b and of the scales are multiplied by. */
struct units {
    float a, b, scales;
};

/* An f16 out is kept within its range: the integers' products add up to 2^23 at most. */
static struct units units_for(const struct ovd_problem *problem, enum value_kind kind)
{
    int dtype = problem->operands[GEMM_A].dtype;
    bool large = kind == VALUES_LARGE, narrow_out = problem->operands[GEMM_OUT].dtype == OVD_F16;

    if (!large && kind != VALUES_SMALL)
        return dtype == OVD_E4M3 ? (struct units){1, 1, 0x1p-4F}
                                 : (struct units){0x1p-4F, 0x1p-4F, 1};
    if (dtype == OVD_E4M3)
        return large ? (struct units){64, 64, 0x1p16F} : (struct units){0x1p-9F, 1, 0x1p-30F};
    if (dtype == OVD_F16)
        return large ? (struct units){16, narrow_out ? 0x1p-12F : 16, 1}
                     : (struct units){0x1p-24F, 16, 1};
    return large ? (struct units){0x1p16F, 0x1p16F, 1} : (struct units){0x1p-36F, 0x1p-36F, 1};
}

static void fill_integers(const struct ovd_problem *problem, const struct filler *filler,
                          uint64_t seed, enum value_kind kind)
{
    const struct ovd_operand *operands = problem->operands;
    struct ovd_operand a = by_address(operands[GEMM_A]), b = by_address(operands[GEMM_B]);
    struct ovd_operand out = by_address(operands[GEMM_OUT]);
    struct units units = units_for(problem, kind);
    double scaled = a.dtype == OVD_E4M3 ? 1 << 2 * (SCALE_LEVELS - 1) : 1;
    int levels =
        random_exact_levels(a.dtype, scaled * (double)ovd_columns(&operands[GEMM_A].layout));
    bool positive = kind == VALUES_ONE_SIGN;

    random_fill_integers(filler, &a, seed, (struct random_integers){units.a, levels, positive});
    random_fill_integers(filler, &b, seed, (struct random_integers){units.b, levels, positive});
    if (gemm_updates_out(problem))
        random_fill_integers(
            filler, &out, seed,
            (struct random_integers){units.a * units.b * units.scales * units.scales, OLD_LEVELS});
    for (int i = GEMM_SCALE_A; i <= GEMM_SCALE_B; i++)
        random_fill_integers(
            filler, &operands[i], seed,
            (struct random_integers){units.scales, SCALE_LEVELS, .positive = true, .powers = true});
}

/* `sparse` is GEMM_A or GEMM_B to give it one impulse along each depth, or -1. */
static void fill_fractions(const struct ovd_problem *problem, const struct filler *filler,
                           uint64_t seed, int sparse)
{
    static const int MATRICES[] = {GEMM_A, GEMM_B, GEMM_OUT};

    for (int i = 0; i < 2 + gemm_updates_out(problem); i++) {
        const struct ovd_operand *operand = &problem->operands[MATRICES[i]];
        struct ovd_operand view = by_address(*operand);
        /* In e4m3, large rows reach its largest value, and tiny ones its subnormals. */
        float radius = view.dtype == OVD_E4M3 ? 28 : 2;
        bool by_columns = is_column_major(&operand->layout) == (sparse == GEMM_A);

        if (MATRICES[i] == sparse)
            random_fill_impulses(filler, &view, seed,
                                 (struct random_impulses){radius, 1, .by_columns = by_columns});
        else
            random_fill(filler, &view, seed,
                        (struct random_range){.radius = radius, .spread = 4, .extreme = 16});
    }
    /* Each scale is drawn separately, from a wide range far from 1, so that a wrong one shows. */
    for (int i = GEMM_SCALE_A; i <= GEMM_SCALE_B; i++)
        random_fill(filler, &problem->operands[i], seed,
                    (struct random_range){.centre = 0.08F, .radius = 0.06F, .spread = 1});
}

void gemm_fill_matrices(const struct ovd_problem *problem, const struct filler *filler,
                        uint64_t seed)
{
    enum value_kind kind = round_value_kind(filler->round);
    int sparse = round_repeat(filler->round) ? GEMM_B : GEMM_A;

    /* Where elements share memory, an impulse would recur along the depth, and the sum round. */
    if (kind == VALUES_IMPULSES && (filler->repetitions[sparse].period ||
                                    !layout_is_unique(&problem->operands[sparse].layout)))
        kind = VALUES_INTEGERS;
    if (values_are_integers(kind))
        fill_integers(problem, filler, seed, kind);
    else
        fill_fractions(problem, filler, seed, kind == VALUES_IMPULSES ? sparse : -1);
}

/* Puts NaN in a block of an operand, unless its indices share elements, as the NaN would spread. */
static void poison(const struct filler *filler, const struct ovd_operand *operand,
                   struct gemm_strides strides, int64_t group, struct gemm_range rows,
                   struct gemm_range columns)
{
    struct ovd_operand view = *operand;

    view.layout = (struct ovd_layout){
        2, {gemm_length(rows), gemm_length(columns)}, {strides.row, strides.column}};
    view = by_address(view);
    if (operand->dtype && layout_is_unique(&operand->layout))
        random_fill_nan(filler, &view, gemm_at(strides, group, rows.first, columns.first));
}

/* The scale blocks for a range of the depth. The range is whole blocks, or the entire depth. */
static struct gemm_range scales_of(const struct gemm *gemm, struct gemm_range depth)
{
    int64_t partial = gemm->form == GEMM_FORM_K ? 0 : GEMM_SCALE_BLOCK - 1;

    if (gemm->scaling != GEMM_BLOCK_SCALED)
        return (struct gemm_range){0, 1};
    return (struct gemm_range){depth.first / GEMM_SCALE_BLOCK,
                               (depth.end + partial) / GEMM_SCALE_BLOCK};
}

/* What to put NaN in. */
enum { IN_A = 1, IN_B = 2, IN_SCALES = 4 };

static void poison_piece(const struct ovd_problem *problem, const struct filler *filler,
                         const struct gemm *gemm, struct gemm_piece piece, unsigned where)
{
    const struct ovd_operand *operands = problem->operands;
    struct gemm_range blocks =
        where & IN_SCALES ? scales_of(gemm, piece.depth) : (struct gemm_range){0, 0};
    bool square = gemm->scaling == GEMM_BLOCK_SCALED && gemm->form != GEMM_FORM_K;

    if (where & IN_A) {
        poison(filler, &operands[GEMM_A], gemm->a, piece.group, piece.rows, piece.depth);
        poison(filler, &operands[GEMM_SCALE_A], gemm->scale_a, piece.group, piece.rows, blocks);
    }
    if (where & IN_B) {
        poison(filler, &operands[GEMM_B], gemm->b, piece.group, piece.depth, piece.columns);
        poison(filler, &operands[GEMM_SCALE_B], gemm->scale_b, piece.group, blocks,
               square ? scales_of(gemm, piece.columns) : piece.columns);
    }
}

/* Puts NaN in the padding of one group, and in a trial's round, in what the round asks for. */
static void poison_group(const struct ovd_problem *problem, const struct filler *filler,
                         const struct gemm *gemm, struct gemm_piece piece)
{
    bool is_empty =
        !gemm_length(piece.rows) || !gemm_length(piece.columns) || !gemm_length(piece.depth);

    if (gemm_pattern_has_nan(filler->round, piece.group) ||
        (is_empty && (filler->round || gemm->form == GEMM_FORM_K)))
        poison_piece(problem, filler, gemm, piece, IN_A | IN_B | IN_SCALES);
    piece.rows = (struct gemm_range){piece.rows.end, gemm->m};
    if (gemm->form == GEMM_FORM_MASKED)
        poison_piece(problem, filler, gemm, piece, IN_A | IN_SCALES);
}

/* Puts NaN where no group should read: padding, what is past the last offset, and their scales. */
static void poison_unread(const struct ovd_problem *problem, const struct filler *filler,
                          const struct gemm *gemm, const int *bounds)
{
    struct gemm_piece rest = {0, {0, gemm->m}, {0, gemm->n}, {0, gemm->k}};
    /* An odd step reaches even and odd groups alike. */
    int64_t step = filler->round ? gemm->groups / MAX_POISONED_GROUPS | 1 : 1;
    long long cursor = 0;

    for (int64_t group = 0; group < gemm->groups; group++) {
        struct gemm_piece piece = gemm_next_piece(gemm, bounds, group, &cursor);

        if (group % step == 0 || group == gemm->groups - 1)
            poison_group(problem, filler, gemm, piece);
    }
    if (gemm->form == GEMM_FORM_M) {
        rest.rows.first = cursor;
        poison_piece(problem, filler, gemm, rest, IN_A | IN_SCALES);
    } else if (gemm->form == GEMM_FORM_N) {
        rest.columns.first = cursor;
        poison_piece(problem, filler, gemm, rest, IN_B | IN_SCALES);
    } else if (gemm->form == GEMM_FORM_K) {
        /* Every row scale belongs to a group. */
        rest.depth.first = cursor;
        poison_piece(problem, filler, gemm, rest,
                     IN_A | IN_B | (gemm->scaling == GEMM_BLOCK_SCALED ? IN_SCALES : 0));
    }
}

void gemm_generate(const struct ovd_problem *problem, const struct filler *filler, uint64_t seed)
{
    struct gemm gemm = gemm_of(problem);
    int bounds[GEMM_MAX_GROUPS] = {0};

    gemm_fill_matrices(problem, filler, seed);
    if (gemm.form != GEMM_FORM_BATCHED) {
        gemm_pattern_bounds(&gemm, filler->round, seed, bounds);
        random_store(filler, &problem->operands[gemm_bounds_index(problem)], bounds);
    }
    gemm.bounds_stride = 1;
    poison_unread(problem, filler, &gemm, bounds);
}

unsigned gemm_round_count(const struct ovd_problem *problem)
{
    return gemm_of(problem).form == GEMM_FORM_BATCHED ? ROUNDS_OF_VALUES : GEMM_PATTERN_ROUNDS;
}

struct op_noise gemm_noise(const struct ovd_problem *problem, int output, unsigned round)
{
    struct gemm gemm = gemm_of(problem);
    enum value_kind kind = round_value_kind(round);
    int dtype = problem->operands[GEMM_A].dtype;
    double tolerance = dtype_tolerance(OVD_F32), k = (double)gemm.k;

    (void)output;
    /* Scales of full precision round even a single product. */
    if (kind >= VALUES_INTEGERS)
        return (struct op_noise){.of_peak = tolerance / 4,
                                 .exact_share = kind != VALUES_IMPULSES || dtype != OVD_E4M3};
    if (dtype == OVD_F32)
        return (struct op_noise){.of_peak = tolerance + FLT_EPSILON * sqrt(k)};
    if (dtype == OVD_E4M3 || gemm.n < FEW_COLUMNS)
        return (struct op_noise){.of_peak = dtype_tolerance(dtype)};
    return (struct op_noise){.of_peak =
                                 fmin(tolerance + FLT_EPSILON * k / 4, dtype_tolerance(dtype))};
}
