version: 1
name: hidden_nan.cuda
op: rms_norm
backend: cuda
include: [../hidden_nan.host, ../shared/sound]
source: kernel.c
description: Gives finite values for a row that has a NaN
