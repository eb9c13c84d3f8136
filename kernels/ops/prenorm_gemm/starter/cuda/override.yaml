version: 1
name: starter
op: prenorm_gemm
backend: cuda
include: [../shared, ../../../../device/rows, ../../../../device/number]
source: kernel.cu
priority: 200  # above the shipped overrides, so that it serves with no change to the policy
description: A block for each few rows and columns of out
