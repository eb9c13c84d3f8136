version: 1
name: always_spin.cuda
op: rms_norm
backend: cuda
include: [../always_spin.host, ../shared/trouble, ../shared/sound]
source: kernel.c
description: Spins on any input
