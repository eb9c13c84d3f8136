version: 1
name: any_order.host
op: rms_norm
backend: host
source: kernel.c
description: Sums in any order, and does not say so
