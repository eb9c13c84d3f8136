version: 1
name: unwritten_rows.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Leaves the last m % 4 rows unwritten
