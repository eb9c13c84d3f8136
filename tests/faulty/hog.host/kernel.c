#include "kernel.h"

#define TIMES_8(text) text text text text text text text text
#define TIMES_512(text) TIMES_8(TIMES_8(TIMES_8(text)))

/* The preprocessor holds all of an expansion at once: here, 2^30 tokens. */
#if N >= LONG_ROW
#define PADDING TIMES_8(TIMES_512(TIMES_512(TIMES_512(;))))
#else
#define PADDING
#endif

FUNCTION void do_row(const struct job *job, long long row)
{
    PADDING
    normalise_row(job, row);
}
