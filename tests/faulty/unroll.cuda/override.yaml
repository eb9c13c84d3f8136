version: 1
name: unroll.cuda
op: rms_norm
backend: cuda
include: [../unroll.host, ../shared/sound]
source: kernel.c
description: Unrolls a whole row, which takes a minute or more to compile at n=32768
