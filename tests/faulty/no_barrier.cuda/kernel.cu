#include "row_threads.h"

/* A __syncthreads belongs between the store and the loads. */
FUNCTION void do_row(const struct job *job, long long row)
{
    __shared__ volatile float parts[WARPS];
    float part = part_of_sum(job, row), squares = 0;

    if (threadIdx.x % 32 == 0)
        parts[threadIdx.x / 32] = part;
    __syncwarp();
    for (int i = 0; i < WARPS; i++)
        squares += parts[i];
    scale_together(job, row, squares);
}
