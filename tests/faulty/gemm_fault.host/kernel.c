#include "gemm.h"
#include "trouble.h"

FUNCTION void misbehave(const struct job *job)
{
    spoil(job, 1000);
#ifdef __CUDACC__
    /* The damage must reach memory before the fault ends the kernel. */
    __threadfence_system();
    __syncthreads();
#endif
    fault(job->out.data);
}
