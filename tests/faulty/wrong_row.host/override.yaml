version: 1
name: wrong_row.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Gets one row wrong, two thirds of the way down
