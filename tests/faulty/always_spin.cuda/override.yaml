version: 1
name: always_spin.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Spins on any input
