/* What the planner and the kernel must agree on. */
#pragma once

/* What the groups divide. Form n is BY_ROWS on the transposed problem. */
#define BY_ROWS 1
#define BY_DEPTH 2
#define BY_BATCH 3
#define BY_COUNT 4

/* The depth of one step, and the elements in a 128-byte line of shared memory. */
#define STEP 64

/* The elements in 16 bytes. */
#define CHUNK 8
