version: 1
name: compile_error.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Does not compile from n=4096 on
