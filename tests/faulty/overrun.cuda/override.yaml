version: 1
name: overrun.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Writes one element past y
