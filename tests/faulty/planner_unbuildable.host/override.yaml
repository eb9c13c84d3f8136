version: 1
name: planner_unbuildable.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Its planner does not compile
