version: 1
name: gemm_empty.cuda
op: grouped_gemm
backend: cuda
include: [../gemm_empty.host, ../shared/gemm]
source: kernel.c
description: Gives an empty group of form k a token
