version: 1
name: gemm_empty.cuda
op: grouped_gemm
backend: cuda
source: kernel.cu
description: Gives an empty group of form k a token
