version: 1
name: axpy_wrong.host
op: axpy
backend: host
source: kernel.c
description: Adds to the middle element twice
