#include "kernels/check/random.h"

#include <sys/param.h>

#include "kernels/contract/layout.h"
#include "ovd_half.h"

#define MAX_ROW_DRAWS 65536

void random_paint_here(const struct stroke *stroke, void *data)
{
    const struct ovd_layout *layout = &stroke->layout;
    int64_t columns = ovd_columns(layout), stride = layout->stride[layout->rank - 1];

    for (int64_t number = 0; number < stroke->rows; number++) {
        struct stroke_row row = stroke_row_of(stroke, number);
        int64_t start = ovd_offset(layout, layout->rank - 1, number);
        for (int64_t i = 0; i < columns; i++) {
            if (!offset_range_has(stroke->skipped, start + i * stride))
                ovd_store(stroke->dtype, data, start + i * stride, stroke_value(stroke, &row, i));
        }
    }
}

void random_move_here(void *to, const void *from, uint64_t bytes)
{
    memcpy(to, from, bytes);
}

struct painter random_painter(void *const *data)
{
    return (struct painter){data, .paint = random_paint_here, .move = random_move_here};
}

/*
 * A tensor has one NaN and one infinity at most, and one of few rows often none: they hide the
 * rest. Where elements are skipped, the row is drawn again until its odd element lies past them.
 */
static long long pick_odd_row(const struct stroke *stroke, long long draw)
{
    const struct ovd_layout *layout = &stroke->layout;

    if (stroke->skipped.first >= stroke->skipped.end)
        return stroke_pick(stroke, draw, MAX(stroke->rows, STROKE_ROW_KINDS));
    for (long long tries = 1; tries <= MAX_ROW_DRAWS; tries++) {
        long long row = stroke_pick(stroke, draw - 2 * tries, stroke->rows);

        if (ovd_offset(layout, layout->rank - 1, row) +
                stroke_odd_column(stroke, row) * layout->stride[layout->rank - 1] >=
            stroke->skipped.end)
            return row;
    }
    return stroke->rows - 1;
}

static void paint(const struct painter *painter, const struct ovd_operand *operand, int64_t first,
                  uint64_t seed, struct random_range range, struct offset_range skipped)
{
    struct stroke stroke = {operand->layout,
                            .dtype = operand->dtype,
                            seed * OVD_MAX_OPERANDS + (uint64_t)operand->index,
                            seed,
                            range,
                            {skipped.first - first, skipped.end - first}};

    if (!operand->dtype || !layout_elements(&operand->layout))
        return;
    /* Shared elements would get whichever value came last, which on a GPU is chance. */
    if (!layout_is_unique(&operand->layout))
        stroke.layout = layout_contiguous(1, (long long[]){layout_span(&operand->layout)});
    stroke.rows = ovd_rows(&stroke.layout);
    if (range.extreme != 0) {
        stroke.nan_row = pick_odd_row(&stroke, 0);
        stroke.infinity_row = pick_odd_row(&stroke, 1);
    }
    painter->paint(&stroke,
                   (char *)painter->data[operand->index] + first * ovd_dtype_bytes(operand->dtype));
}

void random_fill(const struct painter *painter, const struct ovd_operand *operand, uint64_t seed,
                 struct random_range range)
{
    struct repetition repetition = painter->repetitions[operand->index];
    struct offset_range repeats = {repetition.part.first + repetition.period, repetition.part.end};
    struct random_range ordinary = {range.centre, range.radius, range.spread};

    /* What is a gap in one period holds an element in another. */
    if (repetition.period && !layout_is_dense(&operand->layout)) {
        struct ovd_operand span = *operand;

        span.layout = layout_contiguous(1, (long long[]){layout_span(&operand->layout)});
        paint(painter, &span, 0, seed, ordinary, repeats);
    }
    paint(painter, operand, 0, seed, painter->awkward ? range : ordinary, repeats);
}

void random_fill_nan(const struct painter *painter, const struct ovd_operand *view, int64_t first)
{
    paint(painter, view, first, 0, (struct random_range){.centre = NAN, .spread = 1},
          painter->repetitions[view->index].part);
}

void random_store(const struct painter *painter, const struct ovd_operand *operand,
                  const int32_t *values)
{
    int64_t count = operand->layout.size[0], stride = operand->layout.stride[0];
    int64_t run = stride == 1 ? count : 1;

    for (int64_t i = 0; i < count; i += run)
        painter->move((int32_t *)painter->data[operand->index] + i * stride, values + i,
                      (uint64_t)run * sizeof *values);
}
