version: 1
name: overrun.cuda
op: rms_norm
backend: cuda
include: [../overrun.host, ../shared/sound]
source: kernel.c
description: Writes one element past y
