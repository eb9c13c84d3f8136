version: 1
name: grouped_gemm.portable
op: grouped_gemm
backend: cuda
priority: 50
source: kernel.cu
description: mma.sync behind a cp.async pipeline, for bf16 and f16 in any layout, on sm_80 and later
