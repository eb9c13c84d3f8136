version: 1
name: workspace_overrun.host
op: rms_norm
backend: host
include: [../shared/workspace, ../shared/sound]
source: kernel.c
description: Writes one element past its workspace
