version: 1
name: late_start.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Is wrong if x starts late in a cache line
