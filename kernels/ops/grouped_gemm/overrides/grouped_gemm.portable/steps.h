/* The sizes that the planner and the kernel must agree on. */
#pragma once

/* The depth of one step, and the elements in a 128-byte line of shared memory. */
#define STEP 64

/* The elements in 16 bytes of shared memory, where e4m3 is widened to f16. */
#define CHUNK 8
