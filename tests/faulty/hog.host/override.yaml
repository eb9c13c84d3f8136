version: 1
name: hog.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Its compile eats memory from n=4096 on
