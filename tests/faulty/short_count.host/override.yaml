version: 1
name: short_count.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Writes nothing when m is 32768
