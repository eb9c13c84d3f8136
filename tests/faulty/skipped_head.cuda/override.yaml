version: 1
name: skipped_head.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Is wrong for rows that do not start on 16-byte boundaries
