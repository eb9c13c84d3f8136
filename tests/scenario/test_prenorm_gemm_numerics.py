"""prenorm_gemm against float64, from the references and from the shipped override."""

import numpy as np
import pytest

from harness import both_backends
from harness.prenorm_gemm import SHIPPED, Prenorm
from harness.wire import verdict

each_kernel = pytest.mark.parametrize(
    ("backend", "kernel"),
    [
        ("host", "reference"),
        pytest.param("cuda", "reference", marks=pytest.mark.gpu),
        pytest.param("cuda", SHIPPED, marks=pytest.mark.gpu),
    ],
)
M, N, K = 37, 24, 1032


@pytest.fixture
def shared_options():
    return {"allow_slower": True}


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.connect()


def assert_reference_serves(call):
    """It is right, and any override declines."""
    outcome = call.client.call(run=call.message(wait=True))
    assert verdict(outcome) in {("reference", "unsupported"), ("reference", "no_override")}
    call.check(tf32=False)


@each_kernel
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 8), (13, 24, 7168), (137, 24, 28672), (4099, 24, 72), (65, 67, 520), (3, 24, 600008)],
    ids=str,
)
@pytest.mark.parametrize("whole", [False, True], ids=["real", "whole"])
def test_sizes(client, kernel, sizes, whole):
    Prenorm(client, *sizes, whole).run_on(kernel)


@each_kernel
@pytest.mark.parametrize(
    "views",
    [
        {"a": {"strides": (K + 24, 1), "offset": 8}},
        {"b": {"strides": (K + 4, 1), "offset": 4}},
        {"out": {"strides": (1, M)}},
        {"out": {"strides": (3 * N + 1, 3), "offset": 1}},
        {"sqr_sum": {"strides": (5,), "offset": 1}},
    ],
    ids=str,
)
def test_layouts_that_every_kernel_takes(client, kernel, views):
    Prenorm(client, M, N, K, whole=True, **views).run_on(kernel)


@both_backends
@pytest.mark.parametrize(
    "sizes", [(5, 1, 1), (9, 24, 4099), (70, 129, 520), (136, 250, 16391)], ids=str
)
def test_sizes_that_only_the_reference_takes(client, sizes):
    assert_reference_serves(Prenorm(client, *sizes, whole=True))


@both_backends
@pytest.mark.parametrize(
    "views",
    [
        {"a": {"offset": 1}},
        {"b": {"offset": 1}},
        {"a": {"strides": (K + 1, 1)}},
        {"a": {"strides": (1, M)}},
        {"b": {"strides": (1, N)}},
        {"a": {"strides": (0, 0)}},
        {"b": {"strides": (2 * K, 2)}},
    ],
    ids=str,
)
def test_any_layout_gives_the_bits_of_its_contiguous_copy(client, views):
    call, copy = Prenorm(client, M, N, K, **views), Prenorm(client, M, N, K)
    for original, copied in zip(call.inputs, copy.inputs, strict=True):
        copied.store_bits(original.bits())
    assert_reference_serves(call)
    copy.run_on("reference")
    assert call.bits() == copy.bits()


@both_backends
@pytest.mark.parametrize("sizes", [(0, 24, 64), (5, 0, 64), (5, 24, 0), (0, 0, 0)], ids=str)
def test_empty_tensors(client, sizes):
    assert_reference_serves(Prenorm(client, *sizes, whole=True))


@each_kernel
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_input_spoils_only_its_row_or_column(client, kernel, value):
    call = Prenorm(client, M, N, K)
    a, b = call.a.values(), call.b.values()
    a[2, 0] = a[M - 1, K - 1] = b[5, 0] = value
    call.a.store(a)
    call.b.store(b)
    call.run_on(kernel)
    assert np.isfinite(call.out.values()).sum() == (M - 2) * (N - 1)
    assert np.isfinite(call.sqr_sum.values()).sum() == M - 2


@each_kernel
@pytest.mark.parametrize(("a_scale", "b_scale"), [(2.0**50, 2.0**-100), (2.0**-50, 2.0**100)])
def test_values_far_outside_the_range_of_f16(client, kernel, a_scale, b_scale):
    call = Prenorm(client, M, N, K, whole=True)
    call.a.store(call.a.values() * a_scale)
    call.b.store(call.b.values() * b_scale)
    call.run_on(kernel)


@each_kernel
def test_b_keeps_all_the_bits_of_tf32(client, kernel):
    call = Prenorm(client, M, N, 64, whole=True)
    call.b.store(np.sign(call.b.values()) * (1 + 2.0**-10))
    call.run_on(kernel)


@both_backends
def test_a_references_long_sum_of_equal_terms_does_not_drift(client):
    call = Prenorm(client, 2, 2, 3_000_001)
    for tensor in call.inputs:
        tensor.store(np.full(tensor.sizes, 0.1))
    call.run_on("reference")


@each_kernel
def test_the_same_bits_on_every_run(client, kernel):
    Prenorm(client, 13, 24, 7168).assert_steady(kernel, runs=4)
