version: 1
name: slow.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Is right, in n times the time
