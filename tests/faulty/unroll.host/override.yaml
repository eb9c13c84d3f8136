version: 1
name: unroll.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Unrolls a whole row, which takes a minute or more to compile at n=32768
