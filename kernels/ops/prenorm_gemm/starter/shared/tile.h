/* What the planner and the kernel agree on. */
#pragma once

/* On a GPU, a block has this many threads, and this many rows and columns of out. */
#define THREADS 256
#define TILE 8
