/* What an op's `generate` works with, so that one generator serves for a CPU and for a GPU. */
#pragma once

#include <stdbool.h>

#include "kernels/check/fill_pattern.h"

/* Of an operand in which the same memory comes again every `period` elements. */
struct repetition {
    struct offset_range part; /* the elements that share their memory; empty if none do */
    long long period;
};

struct painter {
    void *const *data; /* by operand: its first element, wherever that lies */
    bool awkward;      /* include the values that kernels get wrong */
    void (*paint)(const struct stroke *stroke, void *data);
    void (*move)(void *to, const void *from_here, uint64_t bytes);
    struct repetition repetitions[OVD_MAX_OPERANDS];
};

/* For tensors in this process's own memory. It borrows `data`. */
struct painter random_painter(void *const *data);
void random_paint_here(const struct stroke *stroke, void *data);
void random_move_here(void *to, const void *from, uint64_t bytes);

/* Leaves an absent operand alone. */
void random_fill(const struct painter *painter, const struct ovd_operand *operand, uint64_t seed,
                 struct random_range range);

/*
 * Fills the part of an operand that has the sizes of `view`, and begins `first` elements in.
 * It leaves out elements that share their memory with others.
 */
void random_fill_nan(const struct painter *painter, const struct ovd_operand *view, int64_t first);

/* Stores an i32 operand of one dimension. */
void random_store(const struct painter *painter, const struct ovd_operand *operand,
                  const int32_t *values);
