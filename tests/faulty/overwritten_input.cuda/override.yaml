version: 1
name: overwritten_input.cuda
op: rms_norm
backend: cuda
include: [../overwritten_input.host, ../shared/sound]
source: kernel.c
description: Uses x as scratch space
