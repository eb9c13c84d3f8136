version: 1
name: gemm_live_wrong.cuda
op: grouped_gemm
backend: cuda
source: kernel.cu
description: Spoils out when the first offset or count is -1000000
