version: 1
name: spill.cuda
op: rms_norm
backend: cuda
include: [../shared/sound]
source: kernel.cu
description: Runs out of registers from n=4096 on
