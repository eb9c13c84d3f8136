version: 1
name: hog.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Its compile eats memory from n=4096 on
