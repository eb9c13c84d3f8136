version: 1
name: hidden_nan.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Gives finite values for a row that has a NaN
