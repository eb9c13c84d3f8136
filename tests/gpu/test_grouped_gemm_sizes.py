"""grouped_gemm at the sizes of real models, and past 2^31 elements."""

import numpy as np
import pytest

from harness.grouped_gemm import OVERRIDES, BlankGemm, GroupedGemm, case, cases
from harness.tensor import TOLERANCE, assert_close, from_bits, to_bits

pytestmark = pytest.mark.gpu

ROW, COLUMN = "row", "column"
EXPERTS = np.cumsum([162, 0, 2577, 446, 0, 83])
NAN = 0xFFFF


@pytest.fixture
def shared_options():
    """With 512 groups, fewer tokens make a trial no smaller."""
    return {"allow_slower": True, "rules": [{"match": {"groups": 512}, "trial_memory": "32GiB"}]}


@pytest.fixture(scope="module", params=OVERRIDES)
def kernel(request):
    """Its scope puts one's tests before the other's: the GPU has no room for the trials of both."""
    return request.param


@pytest.fixture
def kernels(kernel):
    """The reference takes its turn beside the override that every GPU has."""
    return (kernel, "reference") if kernel == "portable" else (kernel,)


def large(form, a, b, out=ROW, **options):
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


def write_rows(tensor, index, bits):
    """For a contiguous tensor that is too large to store whole. `index` is of the first row."""
    at = tensor.offset + int(np.dot(index, tensor.strides[:-1])) * tensor.item_bytes
    tensor.buffer.memory.write(bits, tensor.buffer.start + at)


def read_rows(tensor, index, count):
    at = tensor.offset + int(np.dot(index, tensor.strides[:-1])) * tensor.item_bytes
    size = count * tensor.sizes[-1] * tensor.item_bytes
    return (
        tensor.buffer.memory.read(size, tensor.buffer.start + at).view(np.uint16).reshape(count, -1)
    )


def write_nan(tensor, index, count):
    write_rows(tensor, index, np.full((count, tensor.sizes[-1]), NAN, np.uint16))


def write_random(tensor, index, count):
    """Returns what was stored, in float64."""
    random = np.random.default_rng([count, *index])
    bits = to_bits(random.standard_normal((count, tensor.sizes[-1]), np.float32), "bf16")
    write_rows(tensor, index, bits)
    return from_bits(bits, "bf16")


def assert_rows(call, kernels, expected):
    """Runs each kernel. `expected` gives blocks of `out` by the index of their first row."""
    assert not call.objection(kernels[0])
    for kernel in kernels:
        for index, want in expected.items():
            write_nan(call.out, index, len(want))
        call.serve(kernel)
        for index, want in expected.items():
            got = from_bits(read_rows(call.out, index, len(want)), "bf16")
            assert_close(got, want, TOLERANCE["bf16"], f"the {kernel} kernel's out from {index}")


@cases(
    large("m", ROW, COLUMN),
    large("m", COLUMN, ROW, COLUMN, dtype="f16"),
    large("m", ROW, ROW, aligned=False),
    large("k", COLUMN, ROW, accumulate=True),
    large("k", ROW, COLUMN),
    large("n", ROW, ROW),
    large("batched", COLUMN, COLUMN, out_dtype="f32"),
    large("masked", ROW, COLUMN),
)
def test_large_tiles(gemm_client, kernel, case):
    GroupedGemm(gemm_client, **case).run_on(kernel)


@cases(
    case(
        "k",
        form="k",
        groups=range(128, 1025, 128),
        m=768,
        n=2048,
        k=1024,
        layouts=(COLUMN, ROW, ROW),
    )
)
def test_a_block_that_changes_group_gives_the_same_bits_100_times(gemm_client, kernel, case):
    call = GroupedGemm(gemm_client, **case)
    call.run_on(kernel)
    first = call.out.raw()
    for _ in range(100):
        call.serve(kernel)
        assert np.array_equal(call.out.raw(), first)


@cases(case("k", form="k", groups=[384, 640], m=1408, n=1408, k=640, layouts=(COLUMN, ROW, ROW)))
def test_a_may_be_the_transpose_of_b(gemm_client, kernels, case):
    call = GroupedGemm(gemm_client, **case)
    call.alias_a_to_b()
    for kernel in kernels:
        call.run_on(kernel)


@cases(
    case("forward", groups=EXPERTS, m=3268, n=768, k=2048, layouts=(ROW, COLUMN, ROW)),
    case("input-gradient", groups=EXPERTS, m=3268, n=2048, k=768),
    case(
        "weight-gradient",
        form="k",
        groups=EXPERTS,
        m=2048,
        n=768,
        k=3268,
        layouts=(COLUMN, ROW, ROW),
    ),
)
def test_a_layer_with_empty_experts(gemm_client, kernels, case):
    call = GroupedGemm(gemm_client, **case)
    for kernel in kernels:
        call.run_on(kernel)
        if call.form == "k":
            assert not call.out.values()[[1, 4]].any()


@cases(case("masked", form="masked", groups=16, m=4096, n=3072, k=4096))
def test_two_busy_experts_among_idle_ones(gemm_client, kernels, case):
    call, counts, padding = BlankGemm(gemm_client, **case), (4001, 1425), 64
    call.bounds.store([*counts, *[0] * 14])
    expected = {}
    for g, count in enumerate(counts):
        rows = write_random(call.a, (g, 0), count)
        expected[g, 0] = rows @ write_random(call.b, (g, 0), case["k"])
    # The inputs are zero or NaN here, and so would be whatever a kernel made of them.
    kept = {}
    for index in (*enumerate(counts), (2, 0), (15, 0), (15, case["m"] - padding)):
        write_nan(call.a, index, padding)
        kept[index] = write_random(call.out, index, padding)

    assert_rows(call, kernels, expected)
    for index, values in kept.items():
        assert np.array_equal(from_bits(read_rows(call.out, index, padding), "bf16"), values)


# A 32-bit index wraps at expert 256, and an offset in bytes also at 128.
USED = (0, 128, 256, 511)


def bounds_of_used(tokens_each):
    return np.cumsum([tokens_each * (g in USED) for g in range(512)])


@cases(case("m", groups=512, m=4 * 75, n=4096, k=2048))
def test_b_past_two_to_the_31_elements(gemm_client, kernels, case):
    call = BlankGemm(gemm_client, **case)
    call.bounds.store(bounds_of_used(75))
    expected = {
        (75 * i,): write_random(call.a, (75 * i,), 75) @ write_random(call.b, (g, 0), case["k"])
        for i, g in enumerate(USED)
    }
    assert_rows(call, kernels, expected)


@cases(case("k", form="k", groups=512, m=2048, n=4096, k=4 * 10, layouts=(COLUMN, ROW, ROW)))
def test_out_past_two_to_the_31_elements(gemm_client, kernels, case):
    call, m = BlankGemm(gemm_client, **case), case["m"]
    call.bounds.store(bounds_of_used(10))
    call.a.store(np.random.default_rng(1).standard_normal(call.a.sizes))
    a, b = call.a.stored_values()[-100:], write_random(call.b, (0,), case["k"])
    expected = {
        (g, m - 100): a[:, 10 * i : 10 * i + 10] @ b[10 * i : 10 * i + 10]
        for i, g in enumerate(USED)
    }
    assert_rows(call, kernels, expected | {(510, 0): np.zeros((100, case["n"]))})


@cases(case("m", groups=2, m=(1 << 22) + 300, n=512, k=512))
def test_rows_past_two_to_the_31_elements(gemm_client, kernels, case):
    call, m, k = BlankGemm(gemm_client, **case), case["m"], case["k"]
    call.bounds.store([m // 2 + 500, m - 100])
    b = [write_random(call.b, (g, 0), k) for g in range(2)]
    expected = {
        (row,): write_random(call.a, (row,), 400) @ b[g]
        for g, row in ((0, 0), (0, m // 2 - 300), (1, m - 500))
    }
    write_nan(call.a, (m - 100,), 100)
    assert_rows(call, kernels, expected | {(m - 100,): np.zeros((100, case["n"]))})
