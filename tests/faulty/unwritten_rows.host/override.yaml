version: 1
name: unwritten_rows.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Leaves the last m % 4 rows unwritten
