version: 1
name: short_count.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Writes nothing when m is 32768
