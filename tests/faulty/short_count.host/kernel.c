#include "kernel.h"

/* Bug: it keeps the number of rows in 16 bits, which hold one less than 32768. */
FUNCTION void do_row(const struct job *job, long long row)
{
    if (row < (short)job->m)
        normalise_row(job, row);
}
