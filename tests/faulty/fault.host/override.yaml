version: 1
name: fault.host
op: rms_norm
backend: host
include: [../shared/trouble, ../shared/sound]
source: kernel.c
description: Faults when x begins with 1e6
