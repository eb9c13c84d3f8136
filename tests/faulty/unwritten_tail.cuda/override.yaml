version: 1
name: unwritten_tail.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Leaves the last n % 4 elements of each row unwritten
