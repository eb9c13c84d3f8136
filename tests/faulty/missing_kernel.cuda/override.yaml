version: 1
name: missing_kernel.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Plans a kernel that it lacks when m is odd and under 16
