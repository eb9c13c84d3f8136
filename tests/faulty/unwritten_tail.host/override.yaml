version: 1
name: unwritten_tail.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Leaves the last n % 4 elements of each row unwritten
