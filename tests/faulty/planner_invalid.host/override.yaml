version: 1
name: planner_invalid.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Its plan is invalid when m is odd and under 16
