version: 1
name: unwritten_tail.cuda
op: rms_norm
backend: cuda
include: [../unwritten_tail.host, ../shared/sound]
source: kernel.c
description: Leaves the last n % 4 elements of each row unwritten
