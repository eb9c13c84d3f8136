version: 1
name: spin.host
op: rms_norm
backend: host
include: [../shared/trouble, ../shared/sound]
source: kernel.c
description: Spins and writes garbage when x begins with 1e6
