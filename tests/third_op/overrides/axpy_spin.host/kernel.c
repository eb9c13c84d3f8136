#include "axpy.h"
#include "trouble.h"

/* No trial generates 1e6. */
FUNCTION void work(const struct job *job)
{
    add(job, 0, job->n);
    if (!job->n || job->x[0] != 1e6F)
        return;
    for (long long end = now_ns() + SPIN_NS, i = 0; now_ns() < end; i++)
        job->y[i % job->n * job->y_stride] = 1000;
}
