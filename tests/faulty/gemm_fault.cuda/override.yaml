version: 1
name: gemm_fault.cuda
op: grouped_gemm
backend: cuda
source: kernel.cu
description: Spoils out and faults when the first offset or count is -1000000
