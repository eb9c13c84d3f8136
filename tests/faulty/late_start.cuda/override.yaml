version: 1
name: late_start.cuda
op: rms_norm
backend: cuda
include: [../late_start.host, ../shared/sound]
source: kernel.c
description: Is wrong if x starts late in a cache line
