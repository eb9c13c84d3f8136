#include "daemon/roles/checked_run/speed.h"

#include <math.h>

#define SLOWER_FACTOR 1.25
#define ROUGHLY_SLOWER_FACTOR 3
#define SLOWER_MARGIN_US 10

#define USUAL_PAIRS 5
#define USUAL_BUDGET_US 100e3

/* The sample at this position in ascending order, counting from 0. */
static double ranked(const double *samples, int count, int rank)
{
    double found = INFINITY;

    for (int i = 0; i < count; i++) {
        int not_above = 0;
        for (int j = 0; j < count; j++)
            not_above += samples[j] <= samples[i];
        if (not_above > rank)
            found = fmin(found, samples[i]);
    }
    return found;
}

/* Noise only adds time, so compare the override's best run with the reference's lower quartile. */
struct check_timing speed_judge(const struct speed *speed)
{
    double best_us = ranked(speed->kernel_us, speed->pairs, 0);
    double good_us = ranked(speed->reference_us, speed->pairs, (speed->pairs - 1) / 4);
    double factor = speed->is_rough ? ROUGHLY_SLOWER_FACTOR : SLOWER_FACTOR;

    return (struct check_timing){best_us, ranked(speed->reference_us, speed->pairs, 0),
                                 .slower = best_us > factor * good_us + SLOWER_MARGIN_US};
}

bool speed_needs_more(const struct speed *speed)
{
    bool slower = speed_judge(speed).slower;
    double spent_us = 0;

    for (int i = 0; i < speed->pairs; i++)
        spent_us += speed->kernel_us[i] + speed->reference_us[i];
    if (slower)
        return speed->pairs < (spent_us < 10 * USUAL_BUDGET_US ? SPEED_MAX_PAIRS : USUAL_PAIRS);
    return speed->pairs < (spent_us < USUAL_BUDGET_US ? USUAL_PAIRS : 2);
}
