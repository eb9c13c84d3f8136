version: 1
name: grouped_gemm.hopper
op: grouped_gemm
backend: cuda
priority: 100
include: [../../../../device/cluster, ../../../../device/grouped_gemm]
source: kernel.cu
description: wgmma fed by TMA, for aligned bf16, f16 and e4m3 in every form, on sm_90
