version: 1
name: block_scaled.cuda
op: grouped_gemm
backend: cuda
include: [../block_scaled.host]
source: kernel.c
description: Form m with block scaling, for tests that plant a bug in it
