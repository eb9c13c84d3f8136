version: 1
name: rms_norm.host
op: rms_norm
backend: host
priority: 100
source: kernel.c
description: Vectorised for this CPU; rows with unit stride
