/* Expands keys that have ranges or lists into the shapes that they stand for. */
#pragma once

#include "kernels/contract/shape.h"

#define EXPAND_MAX_SHAPES 1024

/*
 * Gives a shape for each combination of the lists' items. A range gives one shape, with its
 * representative value. But a bounded range of token counts gives one for each class that it
 * reaches, with the largest count there, unless an earlier item has that class. The caller frees
 * *shapes, whatever the result.
 */
int expand_keys(const struct op *op, char *const *keys, size_t key_count, struct shape **shapes,
                size_t *count, struct error *err);

/* As expand_keys, but gives a checked call of each shape, with the scalars that the keys set. */
int expand_calls(const struct op *op, char *const *keys, size_t key_count, struct call **calls,
                 size_t *count, struct error *err);
