version: 1
name: local_array.cuda
op: rms_norm
backend: cuda
include: [../shared/sound]
source: kernel.cu
description: Indexes an array at run time from n=4096 on
