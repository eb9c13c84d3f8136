/* The sizes that the planner and the kernel must agree on. */
#pragma once

/* How much of k one step of the main loop covers, and the elements in a line of shared memory. */
#define TILE_K 64

/* A chunk is 16 bytes of shared memory, where every element has 2 bytes: e4m3 is widened to f16. */
#define CHUNK 8
