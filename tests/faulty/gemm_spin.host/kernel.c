#include "gemm.h"
#include "trouble.h"

FUNCTION void misbehave(const struct job *job)
{
    for (long long end = now_ns() + SPIN_NS, i = 0; now_ns() < end; i++)
        spoil(job, (float)(1000 + i % 9973));
}
