version: 1
name: starter
op: grouped_gemm
backend: host
include: [../shared]
source: kernel.c
priority: 200  # above the shipped overrides, so that it serves with no change to the policy
description: A tile at a time, with sums in fp64
