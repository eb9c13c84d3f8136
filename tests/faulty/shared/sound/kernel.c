#include "kernel.h"

FUNCTION void do_row(const struct job *job, long long row)
{
    normalise_row(job, row);
}
