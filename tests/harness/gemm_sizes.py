"""Large grouped_gemm calls in any dtype. Some are too large to store or to check whole."""

import copy

import numpy as np
import pytest

from harness.grouped_gemm import OVERRIDES, case
from harness.scales import scaled
from harness.tensor import STORAGE, TOLERANCE, assert_close, from_bits, to_bits

# The scope puts one's tests before the other's: their daemons would compete for the GPU.
ONE_KERNEL_AFTER_ANOTHER = pytest.mark.parametrize("kernel", OVERRIDES, scope="module")
# A 32-bit index wraps at expert 256, and an offset in bytes of bf16 also at 128.
USED = (0, 128, 256, 511)


def bounds_of_used(tokens_each):
    return np.cumsum([tokens_each * (g in USED) for g in range(512)])


def with_reference(kernel):
    """The reference takes its turn beside the override that every GPU has."""
    return (kernel, "reference") if kernel == "portable" else (kernel,)


def large(form, a, b, out="row", **options):
    """Enough of the largest tiles to fill an H100 twice, with ragged ones at each edge."""
    shape = {
        "m": {"groups": 7, "m": 4203, "n": 2059, "k": 171},
        "k": {"groups": 6, "m": 1157, "n": 1291, "k": 1499},
        "n": {"groups": 7, "m": 2059, "n": 4203, "k": 171},
        "batched": {"groups": 3, "m": 1411, "n": 2059, "k": 267},
        "masked": {"groups": 6, "m": 1157, "n": 1291, "k": 267},
    }[form]
    name = "-".join([form, a, b, *options])
    return case(name, form=form, layouts=(a, b, out), **shape, **options)


def place_of(tensor, index):
    """Of a row, in a contiguous tensor."""
    at = int(np.dot(index, tensor.strides[:-1])) * tensor.item_bytes
    return tensor.buffer.start + tensor.offset + at


def write_rows(tensor, index, values):
    """Returns what was stored, in float64."""
    bits = to_bits(values, tensor.dtype)
    tensor.buffer.memory.write(bits, place_of(tensor, index))
    return from_bits(bits, tensor.dtype)


def read_rows(tensor, index, count):
    size = count * tensor.sizes[-1] * tensor.item_bytes
    bits = tensor.buffer.memory.read(size, place_of(tensor, index)).view(STORAGE[tensor.dtype])
    return from_bits(bits.reshape(count, -1), tensor.dtype)


def write_nan(tensor, index, count):
    write_rows(tensor, index, np.full((count, tensor.sizes[-1]), np.nan, np.float32))


def write_random(tensor, index, count):
    random = np.random.default_rng([count, *index])
    return write_rows(tensor, index, random.standard_normal((count, tensor.sizes[-1]), np.float32))


def write_expert(b, g):
    """Its matrix, which may be row- or column-major."""
    if b.strides[-1] == 1:
        return write_random(b, (g, 0), b.sizes[1])
    turned = copy.copy(b)
    turned.sizes, turned.strides = ([each[i] for i in (0, 2, 1)] for each in (b.sizes, b.strides))
    return write_expert(turned, g).T


def write_products(call, parts):
    """
    Each part is an expert, the index of its first row of a, and its number of rows. Stores their
    inputs, with NaN in all other scales. Gives their products, as assert_rows takes them.
    """
    random, expected = np.random.default_rng(1), {}
    scales = [np.full(scale.sizes, np.nan, np.float32) for scale in call.scales]
    for g, index, count in parts:
        left, right = write_random(call.a, index, count), write_expert(call.b, g)
        if scales:
            own = scales[0][index[:-1]][index[-1] :][:count], scales[1][g]
            for part in own:
                part[...] = 2 ** random.uniform(-2, 2, part.shape)
            left, right = scaled(call.form, left, right, *own)
        expected[index] = left @ right
    for scale, values in zip(call.scales, scales, strict=True):
        scale.store(values)
    return expected


def assert_rows(call, kernel, expected):
    """Runs the call. `expected` gives blocks of `out` by the index of their first row."""
    assert not call.why_declined(kernel)
    for each in with_reference(kernel):
        for index, want in expected.items():
            write_nan(call.out, index, len(want))
        call.serve(each)
        for index, want in expected.items():
            got = read_rows(call.out, index, len(want))
            assert_close(got, want, TOLERANCE[call.a.dtype], f"{each}'s out from {index}")


def assert_two_busy_experts(call, kernel):
    """For form masked with 16 groups of 4096 rows."""
    counts, padding = (4001, 1425), 64
    call.bounds.store([*counts, *[0] * 14])
    expected = write_products(call, [(g, (g, 0), count) for g, count in enumerate(counts)])
    # The inputs are zero or NaN here, and so would be whatever a kernel made of them.
    kept = {}
    for index in (*enumerate(counts), (2, 0), (15, 0), (15, call.sizes["m"] - padding)):
        write_nan(call.a, index, padding)
        kept[index] = write_random(call.out, index, padding)

    assert_rows(call, kernel, expected)
    for index, values in kept.items():
        assert np.array_equal(read_rows(call.out, index, padding), values)


def assert_far_experts(call, kernel):
    """For form m with 512 groups. The USED ones share its rows."""
    each = call.sizes["m"] // len(USED)
    call.bounds.store(bounds_of_used(each))
    parts = [(g, (each * i,), each) for i, g in enumerate(USED)]
    assert_rows(call, kernel, write_products(call, parts))


def assert_same_bits_100_times(call, kernel):
    call.run_without_declining(kernel)
    first = call.out.raw()
    for _ in range(100):
        call.serve(kernel)
        assert np.array_equal(call.out.raw(), first)
