version: 1
name: hidden_nan.cuda
op: rms_norm
backend: cuda
source: kernel.cu
description: Gives finite values for a row that has a NaN
