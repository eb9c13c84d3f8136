/* Arithmetic on a tensor's sizes and strides. A layout must pass layout_check before other use. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "ovd_override.h"

/* Bounds each size, stride, element count and size * stride, so that later sums cannot overflow. */
#define LAYOUT_MAX_ELEMENTS (INT64_C(1) << 48)
#define LAYOUT_TEXT_BYTES 192

/* Checks the rank, sizes and strides. Zeroes unused strides, as of a dimension of size 1. */
int layout_check(struct ovd_layout *layout, struct error *err);

/* Row-major with no gaps. Sizes that are too large are left for layout_check to refuse. */
struct ovd_layout layout_contiguous(long long rank, const long long *sizes);

int64_t layout_elements(const struct ovd_layout *layout);

bool layout_same_sizes(const struct ovd_layout *a, const struct ovd_layout *b);

/* The number of elements from the first to the last, gaps included. 0 for an empty tensor. */
int64_t layout_span(const struct ovd_layout *layout);

/* Whether the layout has no gaps, whatever the order of its dimensions. It must be unique. */
bool layout_is_dense(const struct ovd_layout *layout);

/* True only if it is certain that no two indices address the same element. */
bool layout_is_unique(const struct ovd_layout *layout);

/*
 * Walks the dimensions with a stride above 0, in order of address. It gives the one after `inner`,
 * or the first if `inner` is -1. After the last it gives -1.
 */
int layout_next_outer(const struct ovd_layout *layout, int inner);

/* How far the stride of `dim` exceeds a dense one. `inner` comes before it in that walk. */
int64_t layout_gap(const struct ovd_layout *layout, int inner, int dim);

/* The layout with its last two dimensions swapped. It must have at least two. */
struct ovd_layout layout_transposed(const struct ovd_layout *layout);

/* The same elements in order of address, in as few dimensions as possible. It must be unique. */
struct ovd_layout layout_by_address(const struct ovd_layout *layout);

/* Copies a tensor's elements, and not its gaps, between two places with the same layout. */
void layout_copy(const struct ovd_layout *layout, int element_bytes, void *to, const void *from);

/* The sizes as "[4, 128]". Returns `out`. */
char *layout_format(const struct ovd_layout *layout, char out[LAYOUT_TEXT_BYTES]);
