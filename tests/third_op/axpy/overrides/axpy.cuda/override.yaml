version: 1
name: axpy.cuda
op: axpy
backend: cuda
priority: 100
source: kernel.cu
description: Contiguous f32
