version: 1
name: live_overwrite.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Overwrites the end of x when x begins with 1e6
