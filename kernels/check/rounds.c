#include "kernels/check/rounds.h"

enum value_kind round_value_kind(unsigned round)
{
    static const enum value_kind KINDS[ROUNDS_OF_VALUES] = {
        VALUES_ORDINARY,   VALUES_EDGE_CASES, VALUES_INTEGERS,   VALUES_IMPULSES,
        VALUES_ONE_SIGN,   VALUES_LARGE,      VALUES_SMALL,      VALUES_IMPULSES,
        VALUES_EDGE_CASES, VALUES_EDGE_CASES, VALUES_EDGE_CASES,
    };

    return round < ROUNDS_OF_VALUES ? KINDS[round] : VALUES_INTEGERS;
}

unsigned round_repeat(unsigned round)
{
    unsigned count = 0;

    for (unsigned earlier = 0; earlier < round && earlier < ROUNDS_OF_VALUES; earlier++)
        count += round_value_kind(earlier) == round_value_kind(round);
    return count;
}
