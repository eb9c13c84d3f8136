/* Generated inputs. An element's value depends only on the seed and its row-major number. */
#pragma once

#include <stdint.h>

#include "ovd_override.h"

/* Uniform in [-1, 1). */
float random_uniform(uint64_t seed, uint64_t index);

/* Each row is uniform in centre ± its own radius, which lies between radius/spread and radius. */
struct random_range {
    float centre, radius, spread;
};

/* Does nothing for an absent operand. */
void random_fill(const struct ovd_operand *operand, void *data, uint64_t seed,
                 struct random_range range);
