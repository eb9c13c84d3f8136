version: 1
name: stale_workspace.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Reads its workspace before writing it
