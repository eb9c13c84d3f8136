#include "kernels/check/accuracy.h"

#include <inttypes.h>
#include <math.h>

#include "kernels/contract/dtype.h"

bool accuracy_wants(const struct accuracy *accuracy, const char *operand, int64_t first,
                    int64_t count)
{
    for (const struct accuracy_part *part = accuracy->parts; part && part->output; part++) {
        const struct ovd_layout *layout = &part->output->layout;

        if (count && strcmp(part->output->name, operand) == 0)
            return offset_range_meets(part->range, ovd_offset(layout, layout->rank, first),
                                      ovd_offset(layout, layout->rank, first + count - 1));
    }
    return !accuracy->parts;
}

/*
 * The absolute error of one element. Any two non-finite values match. So does a non-finite result
 * where the exact value is at least `overflow`, as rounding may have overflowed.
 */
static double difference(const struct accuracy_tile *tile, int64_t i, double overflow)
{
    double got = tile->got[i], exact = tile->exact[i];

    if (isfinite(got) && isfinite(exact))
        return fabs(got - exact);
    return !isfinite(got) && !(fabs(exact) < overflow) ? 0 : INFINITY;
}

void accuracy_fail(struct accuracy *accuracy, const char *format, ...)
{
    va_list args;

    if (accuracy->failed)
        return;
    accuracy->failed = true;
    va_start(args, format);
    vsnprintf(accuracy->first_wrong, sizeof accuracy->first_wrong, format, args);
    va_end(args);
}

/*
 * The element to name in a failure: the first whose error is too large both for its own size and
 * for its share of the tile's allowance. If there is none, the worst.
 */
static int64_t first_wrong(const struct accuracy_tile *tile, double overflow, double relative,
                           double allowed)
{
    double worst = 0;
    int64_t worst_at = 0;

    for (int64_t i = 0; i < tile->count; i++) {
        double error = difference(tile, i, overflow);
        if (error > fmax(relative * fabs(tile->exact[i]), allowed / sqrt((double)tile->count)))
            return i;
        if (error > worst) {
            worst = error;
            worst_at = i;
        }
    }
    return worst_at;
}

static void add_whole(struct accuracy *accuracy, const struct accuracy_tile *tile)
{
    double tolerance = dtype_tolerance(tile->coarsest ? tile->coarsest : tile->dtype);
    double overflow = dtype_max(tile->dtype) * (1 - tolerance);
    double errors = 0, exacts = 0;

    for (int64_t i = 0; i < tile->count; i++) {
        double error = difference(tile, i, overflow);
        errors += error * error;
        if (isfinite(tile->got[i]) && isfinite(tile->exact[i]))
            exacts += tile->exact[i] * tile->exact[i];
    }
    accuracy->error_squares += errors;
    accuracy->exact_squares += exacts;
    accuracy->tolerance = fmax(accuracy->tolerance, tolerance);

    double allowed = (tolerance + tile->slack) * sqrt(exacts) + tile->error_bound +
                     dtype_floor(tile->dtype) * sqrt((double)tile->count);
    if (!(sqrt(errors) > allowed) || accuracy->failed)
        return;

    int64_t at = first_wrong(tile, overflow, tolerance + tile->slack, allowed);
    if (accuracy->hide_values)
        accuracy_fail(accuracy, "element %" PRId64 " of %s is wrong", tile->first + at,
                      tile->operand);
    else
        accuracy_fail(accuracy, "element %" PRId64 " of %s is %.9g, and should be %.9g",
                      tile->first + at, tile->operand, tile->got[at], tile->exact[at]);
}

/* If only some of a tile is in accuracy->parts, that much is judged, with the whole's allowance. */
void accuracy_add(struct accuracy *accuracy, const struct accuracy_tile *tile)
{
    struct accuracy_tile rest = *tile;
    int64_t first = 0, end = tile->count;
    double tolerance = dtype_tolerance(tile->coarsest ? tile->coarsest : tile->dtype), lost = 0;

    if (accuracy->parts && !accuracy_wants(accuracy, tile->operand, tile->first, tile->count))
        return;
    while (accuracy->parts && first < end &&
           !accuracy_wants(accuracy, tile->operand, tile->first + first, 1))
        lost += finite_square(tile->exact[first++]);
    while (accuracy->parts && first < end &&
           !accuracy_wants(accuracy, tile->operand, tile->first + end - 1, 1))
        lost += finite_square(tile->exact[--end]);
    rest.first += first;
    rest.count = end - first;
    rest.got += first;
    rest.exact += first;
    rest.error_bound += (tolerance + tile->slack) * sqrt(lost);
    add_whole(accuracy, &rest);
}

double accuracy_error(const struct accuracy *accuracy)
{
    return accuracy->error_squares ? sqrt(accuracy->error_squares / accuracy->exact_squares) : 0;
}
