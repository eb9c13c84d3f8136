/* The sizes that the planner and the kernel must agree on. */
#pragma once

/* A tile of out has any number of rows up to MAX_TILE_M. Two consumer warpgroups share it. */
#define MAX_TILE_M 256
#define TILE_N 128
#define CONSUMERS 2
#define WARPGROUP_THREADS 128
#define THREADS ((CONSUMERS + 1) * WARPGROUP_THREADS)

/*
 * Shared memory is divided into subtiles of 64 lines. A line is 128 bytes along a tensor's
 * contiguous dimension, which is the width of TMA's swizzle.
 */
#define LINE_BYTES 128
#define SUBTILE_LINES 64
#define SUBTILE_BYTES (SUBTILE_LINES * LINE_BYTES)

/*
 * The lines in one TMA box. A K-major a is loaded in half subtiles, which divide more evenly
 * between a cluster's blocks. In FP8 both warpgroups read all of b, so it is one box.
 */
#define A_BOX_LINES(k_major) ((k_major) ? SUBTILE_LINES / 2 : SUBTILE_LINES)
#define B_BOX_LINES(fp8) ((fp8) ? TILE_N : SUBTILE_LINES)

/* See tma.cuh. The product of the two is 2^64, and strides must be under 2^40 bytes. */
#define CLIP_LINES (1 << 25)
#define WRAP_BYTES (1LL << 39)

/*
 * Shared memory holds the pipeline's stages, two output buffers for each consumer warpgroup, and
 * the barriers. In FP8 the scales take the place of each warpgroup's second buffer.
 */
#define PIPELINE_SUBTILES 24
#define MAX_STAGES 8
#define SHARED_BYTES ((PIPELINE_SUBTILES + 2 * CONSUMERS) * SUBTILE_BYTES + 1024)
