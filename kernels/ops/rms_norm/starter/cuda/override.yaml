version: 1
name: starter
op: rms_norm
backend: cuda
include: [../../../../device/rows, ../../../../device/number]
source: kernel.cu
priority: 200  # above the shipped overrides, so that it serves with no change to the policy
description: A block for each row, with 16-byte accesses
