version: 1
name: planner_hang.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Its planner hangs when m is odd and under 16
