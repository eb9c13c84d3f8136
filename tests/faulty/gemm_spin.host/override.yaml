version: 1
name: gemm_spin.host
op: grouped_gemm
backend: host
include: [../shared/gemm, ../shared/trouble]
source: kernel.c
description: Spoils out and spins when the first offset or count is -1000000
