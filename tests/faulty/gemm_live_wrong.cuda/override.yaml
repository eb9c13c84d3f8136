version: 1
name: gemm_live_wrong.cuda
op: grouped_gemm
backend: cuda
include: [../gemm_live_wrong.host, ../shared/gemm]
source: kernel.c
description: Spoils out when the first offset or count is -1000000
