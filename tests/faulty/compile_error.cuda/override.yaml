version: 1
name: compile_error.cuda
op: rms_norm
backend: cuda
include: [../compile_error.host, ../shared/sound]
source: kernel.c
description: Does not compile from n=4096 on
