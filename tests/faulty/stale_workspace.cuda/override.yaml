version: 1
name: stale_workspace.cuda
op: rms_norm
backend: cuda
include: [../stale_workspace.host, ../shared/workspace, ../shared/sound]
source: kernel.c
description: Reads its workspace before writing it
