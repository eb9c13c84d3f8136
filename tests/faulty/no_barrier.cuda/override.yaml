version: 1
name: no_barrier.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Sums through shared memory with no barrier
