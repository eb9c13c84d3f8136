version: 1
name: always_fault.host
op: rms_norm
backend: host
source: kernel.c
description: Faults on any input
