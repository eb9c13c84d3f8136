version: 1
name: workspace_overrun.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Writes one element past its workspace
