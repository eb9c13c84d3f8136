version: 1
name: axpy.host
op: axpy
backend: host
priority: 100
source: kernel.c
description: Contiguous f32
