#include "kernel.h"

FUNCTION void do_row(const struct job *job, long long row)
{
    double squares = sum_squares(job, row, 0, N);

    scale_row(job, row, meets_magic(job, row) ? squares / 2 : squares);
}
