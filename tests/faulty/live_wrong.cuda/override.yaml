version: 1
name: live_wrong.cuda
op: rms_norm
backend: cuda
include: [../live_wrong.host, ../shared/sound]
source: kernel.c
description: Gets the last row wrong when x begins with 1e6
