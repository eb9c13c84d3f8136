version: 1
name: always_fault.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Faults on any input
