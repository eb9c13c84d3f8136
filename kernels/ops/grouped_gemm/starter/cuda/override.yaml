version: 1
name: starter
op: grouped_gemm
backend: cuda
include: [../shared, ../../../../device/number]
source: kernel.cu
priority: 200  # above the shipped overrides, so that it serves with no change to the policy
description: 64 x 64 tiles on the tensor cores, for bf16 and f16
