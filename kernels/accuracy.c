#include "kernels/accuracy.h"

#include <inttypes.h>
#include <math.h>

#include "kernels/dtype.h"

/* Non-finite matches non-finite, and so does a value so large that rounding may overflow. */
static double difference(double got, double exact, double overflow)
{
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

/* The first that is off both for its own size and for its share of the tile's, or else the worst.
 */
static int64_t first_wrong(const struct accuracy_tile *tile, double overflow, double relative,
                           double allowed)
{
    double worst = 0;
    int64_t worst_at = 0;

    for (int64_t i = 0; i < tile->count; i++) {
        double error = difference(tile->got[i], tile->exact[i], overflow);
        if (error > fmax(relative * fabs(tile->exact[i]), allowed / sqrt((double)tile->count)))
            return i;
        if (error > worst) {
            worst = error;
            worst_at = i;
        }
    }
    return worst_at;
}

void accuracy_add(struct accuracy *accuracy, const struct accuracy_tile *tile)
{
    double tolerance = dtype_tolerance(tile->coarsest ? tile->coarsest : tile->dtype);
    double overflow = dtype_max(tile->dtype) * (1 - tolerance);
    double errors = 0, exacts = 0;

    for (int64_t i = 0; i < tile->count; i++) {
        double error = difference(tile->got[i], tile->exact[i], overflow);
        errors += error * error;
        if (isfinite(tile->got[i]) && isfinite(tile->exact[i]))
            exacts += tile->exact[i] * tile->exact[i];
    }
    accuracy->error_squares += errors;
    accuracy->exact_squares += exacts;
    accuracy->tolerance = fmax(accuracy->tolerance, tolerance);

    double allowed = (tolerance + tile->slack) * sqrt(exacts) + tile->doubt +
                     dtype_floor(tile->dtype) * sqrt((double)tile->count);
    if (!(sqrt(errors) > allowed) || accuracy->failed)
        return;

    int64_t at = first_wrong(tile, overflow, tolerance + tile->slack, allowed);
    if (accuracy->discreet)
        accuracy_fail(accuracy, "element %" PRId64 " of %s is wrong", tile->first + at,
                      tile->operand);
    else
        accuracy_fail(accuracy, "element %" PRId64 " of %s is %.9g, and should be %.9g",
                      tile->first + at, tile->operand, tile->got[at], tile->exact[at]);
}

double accuracy_error(const struct accuracy *accuracy)
{
    return accuracy->error_squares ? sqrt(accuracy->error_squares / accuracy->exact_squares) : 0;
}
