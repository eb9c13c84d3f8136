/* What the kernels of neighbour.cu share with the code that launches them. C and CUDA. */
#pragma once

#include <stdint.h>

/* Each byte of the neighbour's own memory. */
#define PASTURE_BYTE 0xa5
#define PASTURE_WORD 0xa5a5a5a5a5a5a5a5ULL

#define NEIGHBOUR_SHARED_WORDS 512

/* In device memory. All but `dismissed` only grow, so nothing is cleared between visits. */
struct neighbourhood {
    unsigned arrived;   /* blocks */
    unsigned dismissed; /* the number of the last visit that is over */
    unsigned harmed;
};
