version: 1
name: axpy_spin.cuda
op: axpy
backend: cuda
source: kernel.cu
description: Spoils y and spins when x begins with 1e6
