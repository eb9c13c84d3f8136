"""Triton kernels that are right unless their FLAWED is set, with launchers and references."""

import torch
import triton
import triton.language as tl

HANG_NS = tl.constexpr(4_000_000_000)


@triton.jit
def double_rows(x, y, columns, BLOCK: tl.constexpr, WRAPS: tl.constexpr, UNMASKED: tl.constexpr):
    row = tl.program_id(0)
    if not WRAPS:
        row = row.to(tl.int64)
    column = tl.arange(0, BLOCK)
    offsets = row * columns + column
    if UNMASKED:
        tl.store(y + offsets, tl.load(x + offsets) * 2)
    else:
        tl.store(y + offsets, tl.load(x + offsets, column < columns) * 2, column < columns)


@triton.jit
def add_rows(x, sums, columns, BLOCK: tl.constexpr, FLAWED: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside = column < columns
    row = tl.load(x + tl.program_id(0).to(tl.int64) * columns + column, inside)
    if FLAWED:
        tl.store(sums + column, tl.load(sums + column, inside) + row, inside)
    else:
        tl.atomic_add(sums + column, row, inside)


@triton.jit
def spin(y, FLAWED: tl.constexpr):
    start = tl.extra.cuda.globaltimer()
    now = start
    while now - start < (HANG_NS if FLAWED else 1):
        now = tl.extra.cuda.globaltimer()
    tl.store(y, now - start)


@triton.jit
def silu_pass(x, dy, out, count, BLOCK: tl.constexpr, BACKWARD: tl.constexpr, FLAWED: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    value = tl.load(x + offsets, inside).to(tl.float32)
    gate = tl.sigmoid(value)
    result = value * gate
    if BACKWARD:
        slope = gate
        if not FLAWED:
            slope += value * gate * (1 - gate)
        result = slope * tl.load(dy + offsets, inside).to(tl.float32)
    tl.store(out + offsets, result, inside)


def double(x, wraps=False, unmasked=False):
    y = torch.empty_like(x)
    double_rows[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]), wraps, unmasked)
    return y


def wrapping_offset(x, flawed):
    return double(x, wraps=flawed)


def missing_mask(x, flawed):
    return double(x, unmasked=flawed)


def endless_loop(x, flawed):
    spin[(1,)](x.new_empty(1, dtype=torch.int64), flawed)
    return double(x)


def race(x, flawed):
    sums = x.new_zeros(x.shape[1])
    add_rows[(len(x),)](x, sums, x.shape[1], triton.next_power_of_2(x.shape[1]), flawed)
    return sums


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, flawed):
        ctx.save_for_backward(x)
        ctx.flawed = flawed
        return Silu.launch(x, x, False, flawed)

    @staticmethod
    def backward(ctx, dy):
        return Silu.launch(*ctx.saved_tensors, dy.contiguous(), True, ctx.flawed), None

    @staticmethod
    def launch(x, dy, backward, flawed):
        out = torch.empty_like(x)
        silu_pass[(triton.cdiv(x.numel(), 1024),)](x, dy, out, x.numel(), 1024, backward, flawed)
        return out


def wrong_gradient(x, flawed):
    return Silu.apply(x, flawed)


def plain_double(x):
    return x * 2


def plain_sum(x):
    return x.sum(0)


def plain_silu(x):
    return torch.nn.functional.silu(x)
