version: 1
name: axpy_wrong.cuda
op: axpy
backend: cuda
source: kernel.cu
description: Adds to the middle element twice
