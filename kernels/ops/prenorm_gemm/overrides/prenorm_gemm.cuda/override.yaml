version: 1
name: prenorm_gemm.cuda
op: prenorm_gemm
backend: cuda
priority: 100
source: kernel.cu
description: One pass over a with TF32 mma.sync, split along k; n up to 128, from sm_80
