version: 1
name: axpy_spin.host
op: axpy
backend: host
include: [../../../faulty/shared/trouble, ../shared]
source: kernel.c
description: Spoils y and spins when x begins with 1e6
