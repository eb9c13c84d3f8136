version: 1
name: skipped_head.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Is wrong for rows that do not start on 16-byte boundaries
