version: 1
name: live_overwrite.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Overwrites the end of x when x begins with 1e6
