version: 1
name: unroll.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Unrolls a whole row, which takes a minute or more to compile at n=32768
