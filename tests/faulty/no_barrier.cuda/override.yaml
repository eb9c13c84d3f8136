version: 1
name: no_barrier.cuda
op: rms_norm
backend: cuda
include: [../shared/row_threads, ../shared/sound]
source: kernel.cu
description: Sums through shared memory with no barrier
