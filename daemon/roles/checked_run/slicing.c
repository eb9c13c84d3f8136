#include "daemon/roles/checked_run/slicing.h"

#include <sys/param.h>

#include "kernels/contract/call.h"
#include "kernels/contract/layout.h"

static bool is_row_major(const struct ovd_layout *layout)
{
    struct ovd_layout sorted = layout_by_address(layout), own = ovd_collapse(layout, layout->rank);

    return memcmp(&sorted, &own, sizeof own) == 0;
}

static uint64_t output_bytes(const struct op *op, const struct ovd_problem *problem, int index)
{
    return op->operands[index].output ? call_operand_bytes(&problem->operands[index]) : 0;
}

/*
 * Whether a correct kernel's results in a slice are independent of the writes that are lost.
 *
 * A kernel may read a row of one output to compute the same row of another, so a slice must have
 * the same rows of each. A kernel that works in place always reads its output. Then no row may be
 * split, and no output may be a sum over the rows.
 */
static bool is_self_contained(const struct slicing *slicing, const struct op *op, bool by_rows)
{
    bool in_place = false, any_whole = false, row_major = true;
    int cut_count = 0;

    for (int i = 0; i < op->operand_count; i++) {
        const struct ovd_operand *operand = &slicing->problem->operands[i];

        if (!output_bytes(op, slicing->problem, i))
            continue;
        in_place |= operand->in_place != 0;
        any_whole |= !slicing->is_cut[i];
        cut_count += slicing->is_cut[i];
        row_major &= !slicing->is_cut[i] || is_row_major(&operand->layout);
    }
    return in_place ? by_rows && row_major && !any_whole : row_major || cut_count == 1;
}

bool slicing_plan(struct slicing *slicing, const struct op *op, const struct ovd_problem *problem,
                  uint64_t most)
{
    int largest = 0;

    for (int i = 0; i < op->operand_count; i++) {
        if (output_bytes(op, problem, i) > output_bytes(op, problem, largest))
            largest = i;
    }
    *slicing = (struct slicing){problem, 1};
    if (output_bytes(op, problem, largest) <= most)
        return true;

    const struct ovd_layout *layout = &problem->operands[largest].layout;
    slicing->count = (int64_t)howmany(output_bytes(op, problem, largest), most);

    bool by_rows = ovd_rows(layout) >= slicing->count;
    slicing->units = by_rows ? ovd_rows(layout) : layout_elements(layout);
    for (int i = 0; i < op->operand_count; i++) {
        uint64_t bytes = output_bytes(op, problem, i);
        slicing->is_cut[i] =
            bytes > most || (bytes && op->token_dims(problem, i) &&
                             layout_elements(&problem->operands[i].layout) % slicing->units == 0);
    }
    return slicing->count <= MIN(SLICING_MAX_SLICES, slicing->units) &&
           is_self_contained(slicing, op, by_rows);
}

/* The offset at which a slice begins, and the one before it ends. */
static int64_t boundary(const struct slicing *slicing, const struct ovd_layout *layout,
                        int64_t slice)
{
    struct ovd_layout walk = layout_by_address(layout);
    int64_t elements = layout_elements(layout);
    int64_t number = elements % slicing->units
                         ? elements * slice / slicing->count
                         : elements / slicing->units * (slicing->units * slice / slicing->count);

    return number == elements ? layout_span(layout) : ovd_offset(&walk, walk.rank, number);
}

struct offset_range slicing_range(const struct slicing *slicing, int output, int64_t slice)
{
    const struct ovd_layout *layout = &slicing->problem->operands[output].layout;

    if (!slicing->is_cut[output])
        return (struct offset_range){0, layout_span(layout)};
    return (struct offset_range){boundary(slicing, layout, slice),
                                 boundary(slicing, layout, slice + 1)};
}

uint64_t slicing_bytes(const struct slicing *slicing, int output)
{
    int64_t most = 0;

    for (int64_t slice = 0; slice < slicing->count; slice++) {
        struct offset_range range = slicing_range(slicing, output, slice);
        most = MAX(most, range.end - range.first);
    }
    return (uint64_t)(most * ovd_dtype_bytes(slicing->problem->operands[output].dtype));
}

/* The first row that starts at or past an offset, in a layout that is row-major. */
static int64_t row_from(const struct ovd_layout *layout, int64_t offset)
{
    int64_t low = 0, high = ovd_rows(layout);

    while (low < high) {
        int64_t middle = low + (high - low) / 2;

        if (ovd_offset(layout, layout->rank - 1, middle) < offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct offset_range slicing_rows(const struct ovd_layout *layout, struct offset_range part)
{
    if (!is_row_major(layout))
        return (struct offset_range){0, ovd_rows(layout)};
    return (struct offset_range){MAX(row_from(layout, part.first + 1) - 1, 0),
                                 row_from(layout, part.end)};
}
