/* What the CUDA reference and its plan agree on. */
#pragma once

#define BACKWARD_THREADS 256

/*
 * A thread takes this many adjacent elements at a time, whatever the layout. So a tensor and its
 * contiguous copy give the same bits.
 */
#define BACKWARD_PACK 8
