version: 1
name: whole_gpu.cuda
op: rms_norm
backend: cuda
include: [../shared/sound]
source: kernel.cu
description: Is right only with the GPU to itself
