version: 1
name: block_scaled.host
op: grouped_gemm
backend: host
source: kernel.c
description: Form m with block scaling, for tests that plant a bug in it
