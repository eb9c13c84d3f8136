version: 1
name: overrun.host
op: rms_norm
backend: host
source: kernel.c
description: Writes one element past y
