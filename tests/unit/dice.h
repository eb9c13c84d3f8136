/* Chance for property tests and fuzzers, with the same cases on every run and every machine. */
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stdint.h>

struct dice {
    uint64_t state;
};

/* From 0 to sides - 1, for up to 2^31 sides. The low bits of this generator are poor. */
static inline int dice_roll(struct dice *dice, int sides)
{
    assert(sides > 0);
    dice->state = dice->state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (int)((dice->state >> 33) % (uint64_t)sides);
}

static inline bool dice_one_in(struct dice *dice, int sides)
{
    return dice_roll(dice, sides) == 0;
}
