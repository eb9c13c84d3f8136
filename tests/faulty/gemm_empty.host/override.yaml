version: 1
name: gemm_empty.host
op: grouped_gemm
backend: host
include: [../shared/gemm]
source: kernel.c
description: Gives an empty group of form k a token
