/* The sizes that the planner and the kernel must agree on. */
#pragma once

/* A tile has any number of rows up to a limit. Two warpgroups share it. */
#define MOST_ROWS 256
#define TILE_COLUMNS 128
#define TEAMS 2
#define TEAM_THREADS 128
#define THREADS ((TEAMS + 1) * TEAM_THREADS)

/* TMA moves panels: 64 lines of 128 bytes. */
#define LINE_BYTES 128
#define PANEL_LINES 64
#define PANEL_BYTES (PANEL_LINES * LINE_BYTES)

/*
 * The lines that one load brings. Where a's lines are its rows, it comes in half panels, which a
 * cluster shares out more evenly. In FP8 both teams read all of b, so it comes at once.
 */
#define A_BOX_LINES(deep) ((deep) ? PANEL_LINES / 2 : PANEL_LINES)
#define B_BOX_LINES(fp8) ((fp8) ? TILE_COLUMNS : PANEL_LINES)

/* See panel.cuh. The product of the two is 2^64, and strides must be under 2^40 bytes. */
#define FENCE_LINES (1 << 25)
#define WRAP_BYTES (1LL << 39)

/*
 * Shared memory holds the ring's stages, two panels of output for each team, and the barriers. In
 * FP8 the scales take the place of one of those two.
 */
#define RING_PANELS 24
#define MOST_STAGES 8
#define SHARED_BYTES ((RING_PANELS + 2 * TEAMS) * PANEL_BYTES + 1024)
