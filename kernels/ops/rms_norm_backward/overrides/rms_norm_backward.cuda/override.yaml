version: 1
name: rms_norm_backward.cuda
op: rms_norm_backward
backend: cuda
priority: 100
include: [../../../../device/cluster, ../../../../device/rms_norm]
source: kernel.cu
description: Streams x and dy through shared memory once, and sums dweight in registers
