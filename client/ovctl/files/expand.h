/* The shapes that one line of a list stands for, when its keys have ranges or lists. */
#pragma once

#include "kernels/contract/shape.h"

#define EXPAND_MAX_SHAPES 1024

/*
 * Gives a shape for each combination of the lists' items. A range gives its representative. But a
 * range of token counts that has an end gives the largest count in each class that it reaches,
 * unless an earlier item has that class. The caller frees *shapes, whatever the result.
 */
int expand_keys(const struct op *op, char *const *keys, size_t key_count, struct shape **shapes,
                size_t *count, struct error *err);
