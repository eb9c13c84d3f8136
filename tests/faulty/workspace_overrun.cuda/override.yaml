version: 1
name: workspace_overrun.cuda
op: rms_norm
backend: cuda
include: [../workspace_overrun.host, ../shared/workspace, ../shared/sound]
source: kernel.c
description: Writes one element past its workspace
