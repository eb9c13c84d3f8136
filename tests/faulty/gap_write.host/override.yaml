version: 1
name: gap_write.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Clears the gaps between the rows of y
