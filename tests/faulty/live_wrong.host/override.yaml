version: 1
name: live_wrong.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Gets the last row wrong when x begins with 1e6
