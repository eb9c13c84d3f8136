version: 1
name: missing_kernel.host
op: rms_norm
backend: host
include: [../shared/sound]
source: kernel.c
description: Plans a kernel that it lacks when m is odd and under 16
