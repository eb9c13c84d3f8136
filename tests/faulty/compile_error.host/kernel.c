#include "kernel.h"

#if N >= LONG_ROW
#error "the row does not fit in a tile"
#endif

FUNCTION void do_row(const struct job *job, long long row)
{
    normalise_row(job, row);
}
