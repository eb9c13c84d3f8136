version: 1
name: fault.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Faults when m is odd
