version: 1
name: axpy_wrong.host
op: axpy
backend: host
include: [../shared]
source: kernel.c
description: Adds to the middle element twice
