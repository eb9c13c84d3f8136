version: 1
name: always_fault.cuda
op: rms_norm
backend: cuda
include: [../always_fault.host, ../shared/trouble, ../shared/sound]
source: kernel.c
description: Faults on any input
