version: 1
name: workspace.host
op: rms_norm
backend: host
source: kernel.c
description: Sound, and needs workspace
