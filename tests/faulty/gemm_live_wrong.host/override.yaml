version: 1
name: gemm_live_wrong.host
op: grouped_gemm
backend: host
include: [../shared/gemm]
source: kernel.c
description: Spoils out when the first offset or count is -1000000
