version: 1
name: hidden_nan.host
op: rms_norm
backend: host
source: kernel.c
description: Gives finite values for a row that has a NaN
