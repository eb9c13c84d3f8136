version: 1
name: frozen.host
op: rms_norm
backend: host
priority: -5
source: kernel.c
description: Right, except that it is wrong at n = 13 and does not compile at n = 17
