#include "kernels/check/random.h"

#include <sys/param.h>

#include "kernels/contract/layout.h"
#include "ovd_half.h"

#define MAX_ROW_DRAWS 65536

const char *filler_round_name(unsigned round)
{
    return round ? "edge cases" : "ordinary values";
}

unsigned filler_round_count(const struct ovd_problem *problem)
{
    (void)problem;
    return 8;
}

void random_host_fill(const struct fill_pattern *pattern, void *data)
{
    const struct ovd_layout *layout = &pattern->layout;
    int64_t columns = ovd_columns(layout), stride = layout->stride[layout->rank - 1];

    for (int64_t number = 0; number < pattern->rows; number++) {
        struct fill_row row = fill_row_of(pattern, number);
        int64_t start = ovd_offset(layout, layout->rank - 1, number);
        for (int64_t i = 0; i < columns; i++) {
            if (!offset_range_has(pattern->skipped, start + i * stride))
                ovd_store(pattern->dtype, data, start + i * stride, fill_value(pattern, &row, i));
        }
    }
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
 * Picks the row for a tensor's one NaN or one infinity. Such a value hides its row's other results,
 * so in a tensor of few rows the pick is often past the last. If some elements are skipped, the row
 * is drawn again until the special element lies after them.
 */
static long long pick_special_row(const struct fill_pattern *pattern, long long draw)
{
    const struct ovd_layout *layout = &pattern->layout;

    if (pattern->skipped.first >= pattern->skipped.end)
        return fill_pick(pattern, draw, MAX(pattern->rows, FILL_ROW_KINDS));
    for (long long tries = 1; tries <= MAX_ROW_DRAWS; tries++) {
        long long row = fill_pick(pattern, draw - 2 * tries, pattern->rows);

        if (ovd_offset(layout, layout->rank - 1, row) +
                fill_special_column(pattern, row) * layout->stride[layout->rank - 1] >=
            pattern->skipped.end)
            return row;
    }
    return pattern->rows - 1;
}

static void fill(const struct filler *filler, const struct ovd_operand *operand, int64_t first,
                 uint64_t seed, struct random_range range, struct offset_range skipped)
{
    struct fill_pattern pattern = {operand->layout,
                                   .dtype = operand->dtype,
                                   seed * OVD_MAX_OPERANDS + (uint64_t)operand->index,
                                   seed,
                                   range,
                                   {skipped.first - first, skipped.end - first}};

    if (!operand->dtype || !layout_elements(&operand->layout))
        return;
    /* If indices share elements, a GPU's writes would race. So fill the span as one row instead. */
    if (!layout_is_unique(&operand->layout))
        pattern.layout = layout_contiguous(1, (long long[]){layout_span(&operand->layout)});
    pattern.rows = ovd_rows(&pattern.layout);
    if (range.extreme != 0) {
        pattern.nan_row = pick_special_row(&pattern, 0);
        pattern.infinity_row = pick_special_row(&pattern, 1);
    }
    filler->fill(&pattern,
                 (char *)filler->data[operand->index] + first * ovd_dtype_bytes(operand->dtype));
}

void random_fill(const struct filler *filler, const struct ovd_operand *operand, uint64_t seed,
                 struct random_range range)
{
    struct repetition repetition = filler->repetitions[operand->index];
    struct offset_range repeats = {repetition.part.first + repetition.period, repetition.part.end};
    struct random_range ordinary = {range.centre, range.radius, range.spread};

    /* In repeated memory, one period's gap is another's element. So fill the gaps first. */
    if (repetition.period && !layout_is_dense(&operand->layout)) {
        struct ovd_operand span = *operand;

        span.layout = layout_contiguous(1, (long long[]){layout_span(&operand->layout)});
        fill(filler, &span, 0, seed, ordinary, repeats);
    }
    fill(filler, operand, 0, seed, filler->round ? range : ordinary, repeats);
}

void random_fill_nan(const struct filler *filler, const struct ovd_operand *view, int64_t first)
{
    fill(filler, view, first, 0, (struct random_range){.centre = NAN, .spread = 1},
         filler->repetitions[view->index].part);
}

void random_store(const struct filler *filler, const struct ovd_operand *operand,
                  const int32_t *values)
{
    int64_t count = operand->layout.size[0], stride = operand->layout.stride[0];
    int64_t run = stride == 1 ? count : 1;

    for (int64_t i = 0; i < count; i += run)
        filler->copy((int32_t *)filler->data[operand->index] + i * stride, values + i,
                     (uint64_t)run * sizeof *values);
}
