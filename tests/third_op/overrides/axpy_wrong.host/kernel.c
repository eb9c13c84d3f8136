#include "axpy.h"

/* Its two halves overlap. */
FUNCTION void work(const struct job *job)
{
    add(job, 0, job->n ? job->n / 2 + 1 : 0);
    add(job, job->n / 2, job->n);
}
