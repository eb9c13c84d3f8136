version: 1
name: gemm_spin.cuda
op: grouped_gemm
backend: cuda
source: kernel.cu
description: Spoils out and spins when the first offset or count is -1000000
