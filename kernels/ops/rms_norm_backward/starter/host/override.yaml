version: 1
name: starter
op: rms_norm_backward
backend: host
include: [../shared, ../../../../device/rows]
source: kernel.c
priority: 200  # above the shipped overrides, so that it serves with no change to the policy
description: A row at a time
