version: 1
name: always_fault.host
op: rms_norm
backend: host
include: [../shared/trouble, ../shared/sound]
source: kernel.c
description: Faults on any input
