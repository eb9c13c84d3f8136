version: 1
name: workspace.host
op: rms_norm
backend: host
include: [../shared/workspace, ../shared/sound]
source: kernel.c
description: Sound, and needs workspace
