version: 1
name: rms_norm.cuda
op: rms_norm
backend: cuda
priority: 100
include: [../../../../device/cluster, ../../../../device/rms_norm]
source: kernel.cu
description: Holds each row in the registers of a warp, a block or a cluster
