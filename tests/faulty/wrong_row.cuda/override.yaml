version: 1
name: wrong_row.cuda
op: rms_norm
backend: cuda
include: [../wrong_row.host, ../shared/sound]
source: kernel.c
description: Gets one row wrong, two thirds of the way down
