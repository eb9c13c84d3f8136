version: 1
name: short_count.cuda
op: rms_norm
backend: cuda
include: [../short_count.host, ../shared/sound]
source: kernel.c
description: Writes nothing when m is 32768
