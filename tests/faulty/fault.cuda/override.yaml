version: 1
name: fault.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Faults when x begins with 1e6
