/* The text of a shape class in stored records' ids. To change it is to change their format. */
#pragma once

#include "kernels/contract/shape.h"

/* Writes the class of `shape` as KEY=VALUE text, without keys at their defaults. Returns `out`. */
char *class_text_format(const struct shape *shape, char out[SHAPE_TEXT_BYTES]);
