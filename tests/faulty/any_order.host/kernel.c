#include "row_threads.h"

FUNCTION void do_row(const struct job *job, long long row)
{
    scale_together(job, row, sum_in_any_order(job, row));
}
