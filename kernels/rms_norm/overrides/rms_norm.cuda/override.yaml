version: 1
name: rms_norm.cuda
op: rms_norm
backend: cuda
priority: 100
source: kernel.cu
description: Reads each row once, into registers, with 16-byte accesses where rows allow
