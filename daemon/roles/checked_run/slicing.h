/*
 * Outputs that are too large to hold are checked a slice at a time, with a run of the kernel for
 * each. What it writes outside the slice is lost. This decides the slices, and does no more.
 */
#pragma once

#include "kernels/contract/op.h"
#include "kernels/contract/portable.h"

#define SLICING_MAX_SLICES 1024

struct slicing {
    const struct ovd_problem *problem;
    int64_t count;
    int64_t units; /* what the slices share out: the largest output's rows, or else its elements */
    bool is_cut[OVD_MAX_OPERANDS]; /* any other output is whole in each slice */
};

/*
 * Slices of about `most` bytes of each output, or just one if all are that small. False if there
 * would be too many, or if a right kernel's results in a slice could depend on what is lost.
 */
bool slicing_plan(struct slicing *slicing, const struct op *op, const struct ovd_problem *problem,
                  uint64_t most);

/* An output's elements in one slice. */
struct offset_range slicing_range(const struct slicing *slicing, int output, int64_t slice);

/* The most bytes that a slice of this output spans. */
uint64_t slicing_bytes(const struct slicing *slicing, int output);

/* The numbers of some rows among which are all that have an element in this part. */
struct offset_range slicing_rows(const struct ovd_layout *layout, struct offset_range part);
