#include "kernels/check/accuracy.h"

#include <inttypes.h>
#include <math.h>
#include <sys/param.h>

#include "kernels/contract/dtype.h"

bool accuracy_wants(const struct accuracy *accuracy, const char *operand, int64_t first,
                    int64_t count)
{
    for (const struct accuracy_part *part = accuracy->parts; part && part->output; part++) {
        const struct ovd_layout *layout = &part->output->layout;

        if (count && strcmp(part->output->name, operand) == 0)
            return !accuracy->failed && part->suspects[first / ovd_columns(layout)] &&
                   offset_range_meets(part->range, ovd_offset(layout, layout->rank, first),
                                      ovd_offset(layout, layout->rank, first + count - 1));
    }
    return !accuracy->parts;
}

/* What a tile's dtype allows. */
struct limits {
    double tolerance, floor, overflow;
    double half_step; /* half a unit in the last place of 1 */
};

static struct limits limits_of(int dtype)
{
    return (struct limits){dtype_tolerance(OVD_F32), dtype_floor(dtype),
                           dtype_max(dtype) * (1 - dtype_tolerance(dtype)), dtype_step(dtype) / 2};
}

/*
 * The absolute error of one element. Any two non-finite values match. So does a non-finite result
 * where the exact value is nearly too large, as rounding may have overflowed.
 */
static double difference(const struct accuracy_tile *tile, int64_t i, const struct limits *limits)
{
    double got = tile->got[i], exact = tile->exact[i];

    if (isfinite(got) && isfinite(exact))
        return fabs(got - exact);
    return !isfinite(got) && !(fabs(exact) < limits->overflow) ? 0 : INFINITY;
}

/* The least error that an element can have had before it was rounded to nearest. */
static double excess(const struct accuracy_tile *tile, int64_t i, const struct limits *limits)
{
    double error = difference(tile, i, limits);
    double power_of_two = ovd_float_from_bits(ovd_float_to_bits(tile->got[i]) & 0x7f800000);
    double rounding = isfinite(power_of_two) ? limits->half_step * power_of_two : 0;

    return error > rounding ? error - rounding : 0;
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

/* The first element that is off by more than `shared` and its own allowance, or -1. */
static int64_t first_beyond(const struct accuracy_tile *tile, const struct limits *limits,
                            double shared)
{
    for (int64_t i = 0; i < tile->count; i++) {
        double error = excess(tile, i, limits);
        double own =
            tile->allowances ? limits->tolerance * fabs(tile->exact[i]) + tile->allowances[i] : 0;

        if (isinf(error) || error > shared + own)
            return i;
    }
    return -1;
}

/* The element to name if the tile fails, or -1 if it passes. */
static int64_t first_wrong(const struct accuracy_tile *tile)
{
    struct limits limits = limits_of(tile->dtype);
    double errors = 0, exacts = 0, root = sqrt((double)tile->count);

    if (tile->allowances)
        return first_beyond(tile, &limits, limits.floor);
    for (int64_t i = 0; i < tile->count; i++) {
        double error = excess(tile, i, &limits);

        errors += error * error;
        exacts += isfinite(tile->got[i]) ? finite_square(tile->exact[i]) : 0;
    }

    double allowed = limits.tolerance * sqrt(exacts) + tile->error_bound + limits.floor * root;
    if (!(sqrt(errors) > allowed))
        return -1;

    /* Prefer an element that fails the tile alone to one that only has more than its share. */
    int64_t at = first_beyond(tile, &limits, allowed);
    return at >= 0 ? at : MAX(first_beyond(tile, &limits, allowed / root), 0);
}

bool accuracy_would_fail(const struct accuracy_tile *tile)
{
    return first_wrong(tile) >= 0;
}

static void add_whole(struct accuracy *accuracy, const struct accuracy_tile *tile)
{
    struct limits limits = limits_of(tile->dtype);
    int64_t at = accuracy->failed ? -1 : first_wrong(tile);

    for (int64_t i = 0; i < tile->count; i++) {
        double error = difference(tile, i, &limits);

        accuracy->error_squares += error * error;
        accuracy->exact_squares += isfinite(tile->got[i]) ? finite_square(tile->exact[i]) : 0;
    }
    accuracy->tolerance = fmax(accuracy->tolerance, dtype_tolerance(tile->dtype));
    if (at < 0)
        return;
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
    double lost = 0;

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
    rest.allowances = tile->allowances ? tile->allowances + first : NULL;
    rest.error_bound += dtype_tolerance(OVD_F32) * sqrt(lost);
    add_whole(accuracy, &rest);
}

double accuracy_error(const struct accuracy *accuracy)
{
    return accuracy->error_squares ? sqrt(accuracy->error_squares / accuracy->exact_squares) : 0;
}
