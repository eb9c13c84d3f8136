version: 1
name: overwritten_input.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Uses x as scratch space
