version: 1
name: spin.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Spins and writes garbage when x begins with 1e6
