version: 1
name: slow.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Is right, in n times the time
