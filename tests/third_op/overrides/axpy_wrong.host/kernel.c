#include "axpy.h"

/* Bug: it adds the vector in two halves, which overlap. */
FUNCTION void work(const struct job *job)
{
    add(job, 0, job->n ? job->n / 2 + 1 : 0);
    add(job, job->n / 2, job->n);
}
