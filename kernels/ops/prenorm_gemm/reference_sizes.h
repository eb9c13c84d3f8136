/* What the CUDA reference and its plan agree on. */
#pragma once

#define PRENORM_THREADS 256

/* A tile of out. Each of its rows has one more sum, that of the squares. */
#define PRENORM_ROWS 8
#define PRENORM_COLUMNS 8
#define PRENORM_SUMS (PRENORM_ROWS * (PRENORM_COLUMNS + 1))
