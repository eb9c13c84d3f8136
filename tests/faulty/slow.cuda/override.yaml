version: 1
name: slow.cuda
op: rms_norm
backend: cuda
include: [../slow.host, ../shared/sound]
source: kernel.c
description: Is right, in n times the time
