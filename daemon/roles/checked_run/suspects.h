/*
 * Decides which rows of an output are checked against fp64, from a comparison with the reference's
 * output. check_kernels.h says what far and flipped elements are.
 */
#pragma once

#include "daemon/roles/backend/check_kernels.h"
#include "kernels/contract/op.h"

/* Sets the comparison's margins for a correct kernel's noise. Its dtype must be set. */
void suspects_set_margins(struct comparison *comparison, struct op_noise noise);

/* Whether more elements flipped than that noise explains, as with a bias. */
bool suspects_flip_too_often(const struct comparison *comparison, struct op_noise noise,
                             struct differences found);

/* Clears the flags of rows that only have flips, except for a sample of them if `with_flips`. */
void suspects_choose(uint8_t *flags, int64_t rows, bool with_flips);
