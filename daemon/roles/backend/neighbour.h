/* What the kernels of neighbour.cu share with the code that launches them. For C and CUDA. */
#pragma once

#include <stdint.h>

/* What the neighbour's memory is filled with. */
#define NEIGHBOUR_BYTE 0xa5
#define NEIGHBOUR_WORD 0xa5a5a5a5a5a5a5a5ULL

#define NEIGHBOUR_SHARED_WORDS 512

/* Lies in device memory. Its fields only grow, so nothing has to be cleared between runs. */
struct neighbour_state {
    unsigned arrived; /* the blocks that have started, over all runs */
    unsigned stopped; /* the number of the last run that was told to stop */
    unsigned corrupted;
};
