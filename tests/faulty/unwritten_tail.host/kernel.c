#include "kernel.h"

/* Bug: it stores packs of four, and forgets what is left of the row. */
FUNCTION void do_row(const struct job *job, long long row)
{
    scale_part(job, row, sum_squares(job, row, 0, N), 0, N / 4 * 4);
}
