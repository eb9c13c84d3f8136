version: 1
name: workspace.cuda
op: rms_norm
backend: cuda
include: [../workspace.host, ../shared/workspace, ../shared/sound]
source: kernel.c
description: Sound, and needs workspace
