/* The functions with which an op's `generate` fills tensors, whether on a CPU or on a GPU. */
#pragma once

#include <stdbool.h>

#include "kernels/check/fill_pattern.h"

/* Describes an operand that a trial has mapped onto the same memory every `period` elements. */
struct repetition {
    struct offset_range part; /* the elements that share their memory; empty if none do */
    long long period;
};

/* Where the tensors to fill are, and how to write to that device. */
struct filler {
    void *const *data; /* by operand: the device address of its first element */
    unsigned round;    /* chooses the kind of data; round 0 has ordinary values */
    void (*fill)(const struct fill_pattern *pattern, void *data);
    void (*copy)(void *to, const void *from_host, uint64_t bytes);
    struct repetition repetitions[OVD_MAX_OPERANDS];
};

/* A few words for the kind of data in a round, such as "impulses". */
const char *filler_round_name(unsigned round);

/* A `round_count` for an op whose rounds differ only in their kind of values. */
unsigned filler_round_count(const struct ovd_problem *problem);

/* A filler for tensors in host memory, which borrows `data`, and its two functions. */
struct filler random_host_filler(void *const *data);
void random_host_fill(const struct fill_pattern *pattern, void *data);
void random_host_copy(void *to, const void *from, uint64_t bytes);

/* Fills an operand with random values. Does nothing if the operand is absent. */
void random_fill(const struct filler *filler, const struct ovd_operand *operand, uint64_t seed,
                 struct random_range range);

/*
 * Puts NaN in the part of an operand that has the layout of `view` and begins `first` elements in.
 * It skips elements that share their memory with others.
 */
void random_fill_nan(const struct filler *filler, const struct ovd_operand *view, int64_t first);

/* Stores an i32 operand of one dimension. */
void random_store(const struct filler *filler, const struct ovd_operand *operand,
                  const int32_t *values);
