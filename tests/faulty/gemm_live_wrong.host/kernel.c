#include "gemm.h"

FUNCTION void misbehave(const struct job *job)
{
    spoil(job, -1);
}
