version: 1
name: grouped_gemm.portable
op: grouped_gemm
backend: cuda
priority: 50
include: [../../../../device/grouped_gemm]
source: kernel.cu
description: mma.sync behind a cp.async pipeline, for bf16, f16 and e4m3 in any layout, from sm_80
