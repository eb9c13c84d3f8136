#include "kernel.h"

/* Bug: it guards the square root with fmax, which turns NaN into 0. */
FUNCTION void do_row(const struct job *job, long long row)
{
    scale_row(job, row, fmax(sum_squares(job, row, 0, N), 0.0));
}
