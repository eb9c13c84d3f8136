#include "kernel.h"

/* Bug: it parks each row's sum in x, once it has no more use for the row. */
FUNCTION void do_row(const struct job *job, long long row)
{
    double squares = sum_squares(job, row, 0, N);

    scale_row(job, row, squares);
    ((float *)job->x)[row * N] = (float)squares;
}
