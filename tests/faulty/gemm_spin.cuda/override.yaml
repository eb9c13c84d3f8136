version: 1
name: gemm_spin.cuda
op: grouped_gemm
backend: cuda
include: [../gemm_spin.host, ../shared/gemm, ../shared/trouble]
source: kernel.c
description: Spoils out and spins when the first offset or count is -1000000
