version: 1
name: spin.cuda
op: rms_norm
backend: cuda
include: [../spin.host, ../shared/trouble, ../shared/sound]
source: kernel.c
description: Spins and writes garbage when x begins with 1e6
