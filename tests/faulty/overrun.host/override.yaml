version: 1
name: overrun.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Writes one element past y
