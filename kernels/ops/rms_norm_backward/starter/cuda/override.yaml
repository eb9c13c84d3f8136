version: 1
name: starter
op: rms_norm_backward
backend: cuda
include: [../shared, ../../../../device/rows, ../../../../device/number]
source: kernel.cu
priority: 200  # above the shipped overrides, so that it serves with no change to the policy
description: A block for each row of dx, and bands of rows for dweight and dbias
