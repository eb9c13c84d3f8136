version: 1
name: fp8.host
op: grouped_gemm
backend: host
source: kernel.c
description: Form k with block scaling, for tests that plant a mistake in it
