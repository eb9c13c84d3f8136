#include "kernel.h"

/* Bug: it sums from the first 16-byte boundary, and forgets what comes before. */
FUNCTION void do_row(const struct job *job, long long row)
{
    int head = (int)(-(unsigned long long)(job->x + row * N) % 16 / sizeof(float));

    scale_row(job, row, sum_squares(job, row, head, N));
}
