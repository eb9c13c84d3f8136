version: 1
name: any_order.host
op: rms_norm
backend: host
include: [../shared/row_threads, ../shared/sound]
source: kernel.c
description: Sums in any order, and does not say so
