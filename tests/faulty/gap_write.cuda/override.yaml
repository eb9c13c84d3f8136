version: 1
name: gap_write.cuda
op: rms_norm
backend: cuda
include: [../gap_write.host, ../shared/sound]
source: kernel.c
description: Clears the gaps between the rows of y
