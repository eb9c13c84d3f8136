version: 1
name: gap_write.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Clears the gaps between the rows of y
