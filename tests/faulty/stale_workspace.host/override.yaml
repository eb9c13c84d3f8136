version: 1
name: stale_workspace.host
op: rms_norm
backend: host
include: [../shared/workspace, ../shared/sound]
source: kernel.c
description: Reads its workspace before writing it
