version: 1
name: live_wrong.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Gets the last row wrong when x begins with 1e6
