version: 1
name: prenorm_gemm.cuda
op: prenorm_gemm
backend: cuda
priority: 100
source: kernel.cu
description: one pass over a with TF32 mma.sync, split along k, for n up to 128 on sm_80 and later
