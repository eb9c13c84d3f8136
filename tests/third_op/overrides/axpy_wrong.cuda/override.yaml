version: 1
name: axpy_wrong.cuda
op: axpy
backend: cuda
include: [../axpy_wrong.host, ../shared]
source: kernel.c
description: Adds to the middle element twice
