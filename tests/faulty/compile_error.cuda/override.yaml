version: 1
name: compile_error.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Does not compile from n=4096 on
