/* A trial feeds a kernel several rounds of data. This file says which kind each round has. */
#pragma once

#include <stdbool.h>

/* The rounds that cover every kind. Each later round has VALUES_INTEGERS, which show the most. */
#define ROUNDS_OF_VALUES 11

/*
 * The kinds from VALUES_INTEGERS on are chosen so that fp32 loses nothing in a sum, however long.
 * The check then allows nothing for the order of additions, and a single wrong term shows.
 */
enum value_kind {
    VALUES_ORDINARY,
    VALUES_EDGE_CASES, /* rows that are zero, tiny or large, a NaN and an infinity */
    VALUES_INTEGERS,   /* small integers of both signs, times a power of two */
    VALUES_ONE_SIGN,   /* positive integers, whose sums outgrow a narrow accumulator */
    VALUES_LARGE,      /* integers times a power of two that overflows f16 on the way */
    VALUES_SMALL,      /* the same with one that underflows it */
    VALUES_IMPULSES,   /* rows of zeros with a few values of full precision */
};

enum value_kind round_value_kind(unsigned round);

/* How many earlier rounds have the same kind, counting only the first ROUNDS_OF_VALUES. */
unsigned round_repeat(unsigned round);

static inline bool values_are_integers(enum value_kind kind)
{
    return kind >= VALUES_INTEGERS && kind != VALUES_IMPULSES;
}
