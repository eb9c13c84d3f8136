version: 1
name: workspace.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Sound, and needs workspace
