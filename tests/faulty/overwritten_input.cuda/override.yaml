version: 1
name: overwritten_input.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Uses x as scratch space
