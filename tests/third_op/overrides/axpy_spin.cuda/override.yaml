version: 1
name: axpy_spin.cuda
op: axpy
backend: cuda
include: [../axpy_spin.host, ../../../faulty/shared/trouble, ../shared]
source: kernel.c
description: Spoils y and spins when x begins with 1e6
