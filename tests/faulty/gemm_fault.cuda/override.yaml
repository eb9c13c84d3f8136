version: 1
name: gemm_fault.cuda
op: grouped_gemm
backend: cuda
include: [../gemm_fault.host, ../shared/gemm, ../shared/trouble]
source: kernel.c
description: Spoils out and faults when the first offset or count is -1000000
