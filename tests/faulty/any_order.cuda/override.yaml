version: 1
name: any_order.cuda
op: rms_norm
backend: cuda
include: [../any_order.host, ../shared/row_threads, ../shared/sound]
source: kernel.c
description: Sums in any order, and does not say so
