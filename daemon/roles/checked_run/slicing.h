/*
 * An output that is too large to allocate is checked one slice at a time. The kernel runs once for
 * each slice, and what it writes outside the slice is lost. This file only chooses the slices.
 */
#pragma once

#include "kernels/contract/op.h"
#include "kernels/contract/portable.h"

#define SLICING_MAX_SLICES 1024

struct slicing {
    const struct ovd_problem *problem;
    int64_t count;
    int64_t units; /* what is divided among slices: the largest output's rows or elements */
    bool is_cut[OVD_MAX_OPERANDS]; /* an output that is not cut is whole in every slice */
};

/*
 * Chooses slices of about `most` bytes of each output, or a single slice if all are that small.
 * False if there would be too many, or if a correct kernel's results could depend on writes that
 * are lost.
 */
bool slicing_plan(struct slicing *slicing, const struct op *op, const struct ovd_problem *problem,
                  uint64_t most);

/* The elements of an output that are in one slice. */
struct offset_range slicing_range(const struct slicing *slicing, int output, int64_t slice);

/* The most bytes that a slice of this output spans. */
uint64_t slicing_bytes(const struct slicing *slicing, int output);

/* A range of row numbers that includes every row with an element in `part`. It may have more. */
struct offset_range slicing_rows(const struct ovd_layout *layout, struct offset_range part);
