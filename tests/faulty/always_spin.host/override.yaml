version: 1
name: always_spin.host
op: rms_norm
backend: host
include: [../shared/trouble, ../shared/sound]
source: kernel.c
description: Spins on any input
