version: 1
name: planner_crash.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Its planner crashes when m is odd and under 16
