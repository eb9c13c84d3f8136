version: 1
name: any_order.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Sums in any order, and does not say so
