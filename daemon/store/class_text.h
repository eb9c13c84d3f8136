/*
 * The text that stands for a shape class in the ids of stored records. To change it is to change
 * the store's format.
 */
#pragma once

#include "kernels/contract/shape.h"

/* Writes the class of `shape` as KEY=VALUE text, without keys at their defaults. Returns `out`. */
char *class_text_format(const struct shape *shape, char out[SHAPE_TEXT_BYTES]);
