version: 1
name: late_start.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Is wrong if x starts late in a cache line
