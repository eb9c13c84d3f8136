version: 1
name: spin.host
op: rms_norm
backend: host
source: kernel.c
description: Spins and writes garbage when m is odd
