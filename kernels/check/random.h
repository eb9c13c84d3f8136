/* The functions with which an op's `generate` fills tensors, whether on a CPU or on a GPU. */
#pragma once

#include <stdbool.h>

#include "kernels/check/fill_pattern.h"
#include "kernels/check/rounds.h"

/* A round in which every element of every input matters: every group and every token is used. */
#define FILLER_FULL_ROUND 15

/* Describes an operand that a trial has mapped onto the same memory every `period` elements. */
struct repetition {
    struct offset_range part; /* the elements that share their memory; empty if none do */
    long long period;
};

/* Where the tensors to fill are, and how to write to that device. */
struct filler {
    void *const *data; /* by operand: the device address of its first element */
    unsigned round;    /* chooses the kind of data: see rounds.h */
    void (*fill)(const struct fill_pattern *pattern, void *data);
    void (*copy)(void *to, const void *from_host, uint64_t bytes);
    struct repetition repetitions[OVD_MAX_OPERANDS];
};

/* A few words for the kind of data in a round, such as "impulses". */
const char *filler_round_name(unsigned round);

/* The `round_count` of an op whose rounds differ only in their kind of values. */
unsigned filler_round_count(const struct ovd_problem *problem);

/* A filler for tensors in host memory, which borrows `data`, and its two functions. */
struct filler random_host_filler(void *const *data);
void random_host_fill(const struct fill_pattern *pattern, void *data);
void random_host_copy(void *to, const void *from, uint64_t bytes);

/*
 * Each fills an operand, and does nothing if it is absent. random_fill suits any round, and heeds
 * the range's `extreme` in those with edge cases. An op chooses the other two by the round's kind.
 */
void random_fill(const struct filler *filler, const struct ovd_operand *operand, uint64_t seed,
                 struct random_range range);
void random_fill_integers(const struct filler *filler, const struct ovd_operand *operand,
                          uint64_t seed, struct random_integers integers);
void random_fill_impulses(const struct filler *filler, const struct ovd_operand *operand,
                          uint64_t seed, struct random_impulses impulses);

/* The most `levels` for which integers fit `dtype`, and `terms` products of two add up exactly. */
int random_exact_levels(int dtype, double terms);

/* The least power of two that is at least `value`, or 1. */
float random_power_above(double value);

/*
 * Puts NaN in the part of an operand that has the layout of `view` and begins `first` elements in.
 * It skips elements that share their memory with others.
 */
void random_fill_nan(const struct filler *filler, const struct ovd_operand *view, int64_t first);

/* Stores an i32 operand of one dimension. Gaps between its elements may be set to -1. */
void random_store(const struct filler *filler, const struct ovd_operand *operand,
                  const int32_t *values);
