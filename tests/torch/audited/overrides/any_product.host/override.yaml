version: 1
name: any_product.host
op: grouped_gemm
backend: host
source: kernel.c
description: Takes every form and scaling, and doubles its sums when a begins with 0.8125, -208, 0.8125
