#include "kernel.h"

/* Bug: it takes rows in tiles of four, and rounds the number of tiles down. */
FUNCTION void do_row(const struct job *job, long long row)
{
    if (row / 4 < job->m / 4)
        normalise_row(job, row);
}
