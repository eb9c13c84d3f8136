version: 1
name: backward.host
op: rms_norm_backward
backend: host
source: kernel.c
description: Takes the layouts that the CUDA override does, so that gradients are leased on a CPU too
