version: 1
name: planner_unbuildable.host
op: rms_norm
backend: host
source: kernel.c
description: Its planner does not compile
