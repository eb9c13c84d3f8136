#include "kernels/check/random.h"

#include <sys/param.h>

#include "base/array.h"
#include "kernels/check/sum_error.h"
#include "kernels/contract/layout.h"
#include "ovd_half.h"

#define MAX_ROW_DRAWS 65536
#define STAGED_VALUES 4096

/* The host fills this many elements at a time. Loops of a constant length get vectorised. */
#define RUN 64

const char *filler_round_name(unsigned round)
{
    static const char *const NAMES[] = {
        [VALUES_ORDINARY] = "ordinary values", [VALUES_EDGE_CASES] = "edge cases",
        [VALUES_INTEGERS] = "integers",        [VALUES_ONE_SIGN] = "integers of one sign",
        [VALUES_LARGE] = "large values",       [VALUES_SMALL] = "small values",
        [VALUES_IMPULSES] = "impulses",
    };

    return NAMES[round_value_kind(round)];
}

unsigned filler_round_count(const struct ovd_problem *problem)
{
    (void)problem;
    return ROUNDS_OF_VALUES;
}

/* Computes at least `count` values of a row, from column `first`. */
static void compute_run(const struct fill_pattern *pattern, const struct fill_row *row,
                        int64_t first, int64_t count, float *restrict values)
{
    if (pattern->kind == FILL_INTEGERS && !pattern->integers.powers) {
        struct random_integers plain = pattern->integers;
        uint16_t bits[RUN];

        for (int i = 0; i < RUN; i += 4) {
            uint64_t draw = fill_integer_draw(row, first + i);
            memcpy(bits + i, &draw, sizeof draw);
        }
        /* A constant here takes the branch out of the loop. */
        plain.powers = 0;
        for (int i = 0; i < RUN; i++)
            values[i] = fill_integer(&plain, row, bits[i]);
    } else if (pattern->kind == FILL_UNIFORM) {
        for (int64_t i = 0; i < count; i++)
            values[i] = fill_uniform(pattern, row, first + i);
    } else {
        for (int64_t i = 0; i < count; i++)
            values[i] = fill_value(pattern, row, first + i);
    }
}

static void store_run(int dtype, const float *restrict values, void *restrict to)
{
    if (dtype == OVD_F32) {
        memcpy(to, values, RUN * sizeof *values);
    } else if (dtype == OVD_BF16) {
        for (int i = 0; i < RUN; i++)
            ((uint16_t *)to)[i] = ovd_to_bf16(values[i]);
    } else if (dtype == OVD_F16) {
        for (int i = 0; i < RUN; i++)
            ((uint16_t *)to)[i] = ovd_to_f16(values[i]);
    } else {
        for (int i = 0; i < RUN; i++)
            ((uint8_t *)to)[i] = ovd_to_e4m3(values[i]);
    }
}

static void fill_row(const struct fill_pattern *pattern, int64_t number, void *data)
{
    const struct ovd_layout *layout = &pattern->layout;
    int64_t columns = ovd_columns(layout), stride = layout->stride[layout->rank - 1];
    int64_t start = ovd_offset(layout, layout->rank - 1, number);
    struct fill_row row = fill_row_of(pattern, number);
    float values[RUN];

    for (int64_t first = 0; first < columns; first += RUN, start += RUN * stride) {
        int64_t count = MIN(RUN, columns - first), last = start + (count - 1) * stride;

        if (offset_range_has(pattern->skipped, start) && offset_range_has(pattern->skipped, last))
            continue;
        compute_run(pattern, &row, first, count, values);
        if (count == RUN && stride == 1 && !offset_range_meets(pattern->skipped, start, last)) {
            store_run(pattern->dtype, values,
                      (char *)data + start * ovd_dtype_bytes(pattern->dtype));
            continue;
        }
        for (int64_t i = 0; i < count; i++) {
            if (!offset_range_has(pattern->skipped, start + i * stride))
                ovd_store(pattern->dtype, data, start + i * stride, values[i]);
        }
    }
}

void random_host_fill(const struct fill_pattern *pattern, void *data)
{
    for (int64_t number = 0; number < pattern->rows; number++)
        fill_row(pattern, number, data);
}

void random_host_copy(void *to, const void *from, uint64_t bytes)
{
    memcpy(to, from, bytes);
}

struct filler random_host_filler(void *const *data)
{
    return (struct filler){data, .fill = random_host_fill, .copy = random_host_copy};
}

/*
 * Picks the row for a tensor's one NaN or one infinity, by its `kind`. Such a value hides its row's
 * other results, so in a tensor of few rows the pick is often past the last. If some elements are
 * skipped, the row is drawn again until the special element lies after them.
 */
static long long pick_special_row(const struct fill_pattern *pattern, int kind)
{
    const struct ovd_layout *layout = &pattern->layout;
    long long draw = kind == FILL_ROW_INFINITY;

    if (pattern->rows < FILL_ROW_KINDS)
        return (kind + FILL_ROW_KINDS - (int)(pattern->turn % FILL_ROW_KINDS)) % FILL_ROW_KINDS;
    if (pattern->skipped.first >= pattern->skipped.end)
        return fill_pick(pattern, draw, pattern->rows);
    for (long long tries = 1; tries <= MAX_ROW_DRAWS; tries++) {
        long long row = fill_pick(pattern, draw - 2 * tries, pattern->rows);

        if (ovd_offset(layout, layout->rank - 1, row) +
                fill_special_column(pattern, row) * layout->stride[layout->rank - 1] >=
            pattern->skipped.end)
            return row;
    }
    return pattern->rows - 1;
}

/* Later rounds of edge cases give the first row each kind that no other round has. */
static void place_edge_cases(struct fill_pattern *pattern, unsigned repeat)
{
    static const int FIRST_ROWS[] = {FILL_ROW_ZERO, FILL_ROW_NAN, FILL_ROW_INFINITY};

    if (repeat)
        pattern->turn = (uint64_t)FIRST_ROWS[(repeat - 1) % ARRAY_COUNT(FIRST_ROWS)];
    pattern->nan_row = pick_special_row(pattern, FILL_ROW_NAN);
    pattern->infinity_row = pick_special_row(pattern, FILL_ROW_INFINITY);
}

/* The first round of impulses starts at the ends of the rows, and a later one anywhere. */
static void place_impulses(struct fill_pattern *pattern, unsigned repeat)
{
    const struct ovd_layout *layout = &pattern->layout;

    pattern->impulses.by_columns &= layout->rank > 1;

    long long length = layout->size[layout->rank - 1 - pattern->impulses.by_columns];
    pattern->spacing = (long long)random_power_above((double)length / pattern->impulses.count);
    if (repeat)
        pattern->shift = (long long)(random_bits(pattern->turn, 0) >> 16) % (length / 2 + 1);
}

/* `pattern` has only its kind and that kind's description. */
static void fill(const struct filler *filler, const struct ovd_operand *operand, int64_t first,
                 uint64_t seed, struct fill_pattern pattern, struct offset_range skipped)
{
    if (!operand->dtype || !layout_elements(&operand->layout))
        return;
    /* If indices share elements, a GPU's writes would race. So fill the span as one row instead. */
    pattern.layout = layout_is_unique(&operand->layout)
                         ? operand->layout
                         : layout_contiguous(1, (long long[]){layout_span(&operand->layout)});
    pattern.rows = ovd_rows(&pattern.layout);
    pattern.dtype = operand->dtype;
    pattern.seed = seed * OVD_MAX_OPERANDS + (uint64_t)operand->index;
    pattern.turn = seed;
    pattern.skipped = (struct offset_range){skipped.first - first, skipped.end - first};
    if (pattern.range.extreme != 0)
        place_edge_cases(&pattern, round_repeat(filler->round));
    if (pattern.kind == FILL_IMPULSES)
        place_impulses(&pattern, round_repeat(filler->round));
    filler->fill(&pattern,
                 (char *)filler->data[operand->index] + first * ovd_dtype_bytes(operand->dtype));
}

static void fill_operand(const struct filler *filler, const struct ovd_operand *operand,
                         uint64_t seed, struct fill_pattern pattern)
{
    struct repetition repetition = filler->repetitions[operand->index];
    struct offset_range repeats = {repetition.part.first + repetition.period, repetition.part.end};

    /* In repeated memory, one period's gap is another's element. So fill the gaps first. */
    if (repetition.period && !layout_is_dense(&operand->layout)) {
        struct ovd_operand span = *operand;
        struct fill_pattern plain = pattern;

        span.layout = layout_contiguous(1, (long long[]){layout_span(&operand->layout)});
        plain.range.extreme = 0;
        fill(filler, &span, 0, seed, plain, repeats);
    }
    fill(filler, operand, 0, seed, pattern, repeats);
}

void random_fill(const struct filler *filler, const struct ovd_operand *operand, uint64_t seed,
                 struct random_range range)
{
    if (round_value_kind(filler->round) != VALUES_EDGE_CASES)
        range.extreme = 0;
    fill_operand(filler, operand, seed, (struct fill_pattern){.range = range});
}

void random_fill_integers(const struct filler *filler, const struct ovd_operand *operand,
                          uint64_t seed, struct random_integers integers)
{
    fill_operand(filler, operand, seed,
                 (struct fill_pattern){.kind = FILL_INTEGERS, .integers = integers});
}

void random_fill_impulses(const struct filler *filler, const struct ovd_operand *operand,
                          uint64_t seed, struct random_impulses impulses)
{
    fill_operand(filler, operand, seed,
                 (struct fill_pattern){.kind = FILL_IMPULSES, .impulses = impulses});
}

int random_exact_levels(int dtype, double terms)
{
    /* An f32 gets no more bits than TF32 has. FP8 tensor cores add 128 terms within 13 bits. */
    double most = dtype == OVD_E4M3 ? 7 : dtype == OVD_BF16 ? 255 : 2047;

    return (int)fmax(fmin(sqrt(EXACT_SUM_LIMIT / fmax(terms, 1)), most), 1);
}

float random_power_above(double value)
{
    return (float)exp2(ceil(log2(fmax(value, 1))));
}

void random_fill_nan(const struct filler *filler, const struct ovd_operand *view, int64_t first)
{
    fill(filler, view, first, 0, (struct fill_pattern){.range = {.centre = NAN, .spread = 1}},
         filler->repetitions[view->index].part);
}

void random_store(const struct filler *filler, const struct ovd_operand *operand,
                  const int32_t *values)
{
    int64_t count = operand->layout.size[0], stride = operand->layout.stride[0];
    int64_t run = stride ? (STAGED_VALUES - 1) / stride + 1 : count;
    int32_t staged[STAGED_VALUES];

    /* Each copy waits for the device, so the gaps are copied too. */
    for (int64_t first = 0; first < count; first += run) {
        int64_t length = MIN(run, count - first), span = (length - 1) * stride + 1;

        memset(staged, 0xff, (size_t)span * sizeof *staged);
        for (int64_t i = 0; i < length; i++)
            staged[i * stride] = values[first + i];
        filler->copy((int32_t *)filler->data[operand->index] + first * stride, staged,
                     (uint64_t)span * sizeof *staged);
    }
}
