version: 1
name: live_overwrite.cuda
op: rms_norm
backend: cuda
include: [../live_overwrite.host, ../shared/sound]
source: kernel.c
description: Overwrites the end of x when x begins with 1e6
