version: 1
name: unwritten_rows.cuda
op: rms_norm
backend: cuda
include: [../unwritten_rows.host, ../shared/sound]
source: kernel.c
description: Leaves the last m % 4 rows unwritten
