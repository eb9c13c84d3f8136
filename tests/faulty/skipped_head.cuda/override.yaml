version: 1
name: skipped_head.cuda
op: rms_norm
backend: cuda
include: [../skipped_head.host, ../shared/sound]
source: kernel.c
description: Is wrong for rows that do not start on 16-byte boundaries
