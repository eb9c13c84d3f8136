version: 1
name: missing_kernel.cuda
op: rms_norm
backend: cuda
include: [../missing_kernel.host, ../shared/sound]
source: kernel.c
description: Plans a kernel that it lacks when m is odd and under 16
