version: 1
name: hog.cuda
op: rms_norm
backend: cuda
include: [../hog.host, ../shared/sound]
source: kernel.c
description: Its compile eats memory from n=4096 on
