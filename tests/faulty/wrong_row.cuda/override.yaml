version: 1
name: wrong_row.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Gets one row wrong, two thirds of the way down
