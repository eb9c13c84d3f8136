#include "kernel.h"

/* Bug: one row, however many there are, loses half of its sum. */
FUNCTION void do_row(const struct job *job, long long row)
{
    scale_row(job, row, sum_squares(job, row, 0, row == job->m * 2 / 3 ? N / 2 : N));
}
