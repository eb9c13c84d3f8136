version: 1
name: fault.cuda
op: rms_norm
backend: cuda
include: [../fault.host, ../shared/trouble, ../shared/sound]
source: kernel.c
description: Faults when x begins with 1e6
