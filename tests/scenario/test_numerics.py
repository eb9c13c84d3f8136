"""rms_norm against float64, from the reference and from the shipped override."""

import numpy as np
import pytest

from harness import both_backends
from harness.rms_norm import RmsNorm
from harness.tensor import rounded
from harness.wire import verdict

pytestmark = [both_backends, pytest.mark.warm_cache]
each_dtype = pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.connect()


@pytest.fixture(params=["reference", "override"])
def run(request, shared_daemon):
    """
    Runs a call and checks its outputs. Unless `may_decline` is set, the override must take it.
    """

    def run(call, may_decline=False):
        if request.param == "reference":
            assert verdict(call.run(reference=True)) == ("reference", "policy")
            return
        allowed = [(shared_daemon.shipped, "")]
        if may_decline:
            allowed.append(("reference", "unsupported"))
        assert verdict(call.run(wait=True)) in allowed

    return run


def assert_as_its_copy(client, run, sizes, views, in_place="no", **options):
    """The copy is contiguous, aligned and not in place."""
    call = RmsNorm(client, sizes, "bf16", views=views, in_place=in_place, **options)
    copy = RmsNorm(client, sizes, "bf16", **options)
    copy.copy_inputs(call)
    run(call)
    run(copy)
    for got, expected in zip(call.outputs, copy.outputs, strict=True):
        assert np.array_equal(got.bits(), expected.bits()), got.name


@each_dtype
@pytest.mark.parametrize("weight", ["same", "f32", None])
def test_dtypes(client, run, dtype, weight):
    run(RmsNorm(client, (4, 1152), dtype, weight, rstd=weight is not None))


@each_dtype
@pytest.mark.parametrize(
    "n", [1, 7, 8, 24, 33, 120, 255, 896, 2880, 4097, 5120, 12288, 32768, 40000, 262144]
)
def test_awkward_row_lengths(client, run, dtype, n):
    run(RmsNorm(client, (5, n), dtype))


@pytest.mark.parametrize("n", [1024, 4097])
@pytest.mark.parametrize("operand", ["x", "weight", "y"])
def test_one_element_into_its_buffer(client, run, operand, n):
    assert_as_its_copy(client, run, (8, n), {operand: {"offset": 1}})


@pytest.mark.parametrize("operand", ["bias", "residual", "residual_out"])
def test_an_addend_one_element_into_its_buffer(client, run, operand):
    views = {operand: {"offset": 1}}
    assert_as_its_copy(client, run, (8, 1024), views, bias="same", residual=True)


@pytest.mark.parametrize(("n", "stride"), [(100, 101), (4096, 4099), (40000, 40008)])
def test_sliced_rows_in_place_are_as_their_contiguous_copy(client, run, n, stride):
    views = {"x": {"strides": (stride, 1)}, "residual": {"strides": (2 * stride, 1)}}
    assert_as_its_copy(client, run, (5, n), views, residual=True, in_place="yes")


def test_slice_of_qkv_is_as_its_contiguous_copy(client, run):
    assert_as_its_copy(client, run, (4, 32, 128), {"x": {"strides": (6144, 128, 1)}})


@pytest.mark.parametrize(
    "sizes", [(128,), (65536, 1, 128), (2, 1, 3, 1, 2, 2, 3, 128), (1031, 128)], ids=str
)
def test_ranks_and_row_counts(client, run, sizes):
    run(RmsNorm(client, sizes))


def test_rstd_may_keep_its_last_dimension(client, run):
    run(RmsNorm(client, (3, 5, 128), views={"rstd": {"sizes": (3, 5, 1)}}))


@pytest.mark.parametrize(
    ("views", "may_decline"),
    [
        pytest.param({"x": {"strides": (0, 128, 1)}}, False, id="x-repeats-rows"),
        pytest.param({"x": {"strides": (5, 1, 0)}}, True, id="x-repeats-columns"),
        pytest.param({"x": {"strides": (1, 3, 15)}}, True, id="x-transposed"),
        pytest.param({"x": {"strides": (128, 384, 1)}}, False, id="x-rows-permuted"),
        pytest.param({"x": {"strides": (700, 131, 1)}}, False, id="x-rows-unaligned"),
        pytest.param({"weight": {"strides": (0,)}}, True, id="weight-repeats"),
        pytest.param({"weight": {"strides": (3,)}}, True, id="weight-strided"),
        pytest.param({"y": {"strides": (800, 160, 1), "offset": 8}}, False, id="y-sliced"),
        pytest.param({"y": {"strides": (1024, 160, 1)}}, False, id="y-sliced-twice"),
        pytest.param({"y": {"strides": (1280, 256, 2)}}, True, id="y-strided"),
        pytest.param({"y": {"strides": (1, 3, 15)}}, True, id="y-transposed"),
        pytest.param({"rstd": {"strides": (2, 7), "offset": 1}}, True, id="rstd-strided"),
    ],
)
def test_layouts(client, run, views, may_decline):
    run(RmsNorm(client, (3, 5, 128), "bf16", views=views), may_decline)


@pytest.mark.parametrize("sizes", [(3, 0, 2520), (0,), (4, 0)], ids=str)
def test_empty_tensors(client, run, sizes):
    run(RmsNorm(client, sizes, "bf16"), may_decline=True)
    run(RmsNorm(client, sizes, "bf16", bias="f32", residual=True, in_place="yes"), may_decline=True)
    run(RmsNorm(client, (3, 128), "bf16"))


@pytest.mark.parametrize("eps", [-0.01, 0, 1e-5, 100, -1e6])
def test_eps(client, run, eps):
    run(RmsNorm(client, (5, 128), eps=eps))


@each_dtype
def test_non_finite_values_stay_in_their_row(client, run, dtype):
    call = RmsNorm(client, (8, 120), dtype)
    x = call.x.values()
    x[1, 0], x[3, 119], x[4, 60], x[6] = np.nan, np.inf, -np.inf, 0
    call.x.store(x)
    run(call)
    assert np.isfinite(call.y.values()[[0, 2, 5, 6, 7]]).all()


def test_f16_squares_are_not_summed_in_f16(client, run):
    call = RmsNorm(client, (2, 896), "f16")
    call.x.store(np.full((2, 896), [[60000], [1e-6]]))
    run(call)


@pytest.mark.parametrize(
    ("n", "many", "options"),
    [
        (77, 3000, {"dtype": "bf16"}),
        (120, 3000, {}),
        (4099, 600, {"dtype": "f16", "bias": "same", "residual": True}),
        (5120, 600, {}),
        (40000, 40, {}),
        (100001, 10, {"dtype": "bf16"}),
        (262144, 9, {}),
    ],
)
def test_a_rows_bits_depend_on_that_row_alone(client, run, n, many, options):
    crowd = RmsNorm(client, (many, n), **options)
    run(crowd)
    y, rstd = crowd.y.bits(), crowd.rstd.bits()
    run(crowd)
    assert np.array_equal(crowd.y.bits(), y)

    for m in (1, 3):
        few = RmsNorm(client, (m, n), **options)
        few.copy_inputs(crowd, slice(-m, None))
        run(few)
        assert np.array_equal(few.y.bits(), y[-m:])
        assert np.array_equal(few.rstd.bits(), rstd[-m:])


def test_device_buffers(client, run):
    run(RmsNorm(client, (5, 896), "bf16", memory="device", views={"y": {"strides": (1024, 1)}}))


@each_dtype
@pytest.mark.parametrize("weight", ["same", "f32"])
@pytest.mark.parametrize("out_dtype", [None, "f32"])
@pytest.mark.parametrize("offset", [0, 1])
def test_round_before_weight_decides_the_bits(client, run, dtype, weight, out_dtype, offset):
    """Given the kernel's own rstd, the steps of transformers' norms must give y's very bits."""
    options = {"out_dtype": out_dtype, "weight_offset": offset}
    call = RmsNorm(client, (9, 1152), dtype, weight, round_before_weight=True, **options)
    run(call)
    normal = np.float32(call.x.values()) * np.float32(call.rstd.values())[:, None]
    factor = np.float32(call.weight.values()) + np.float32(offset)
    twice = rounded(rounded(normal, dtype) * factor, call.y.dtype)
    assert np.array_equal(call.y.values(), twice)

    if dtype != "f32":
        call.round_before_weight = False
        run(call)
        assert np.mean(call.y.values() != twice) > 0.1


@pytest.mark.parametrize("rounds", [False, True])
def test_f32_output_without_a_weight(client, run, rounds):
    call = RmsNorm(client, (5, 896), "bf16", None, out_dtype="f32", round_before_weight=rounds)
    run(call)
    assert np.array_equal(call.y.values(), rounded(call.y.values(), "bf16")) == rounds


@pytest.mark.parametrize("offset", [1, -1, 0.3, 1e-30, 1e6])
def test_the_offset_is_added_in_fp32(client, run, offset):
    run(RmsNorm(client, (5, 896), "bf16", out_dtype="f32", weight_offset=offset))


@pytest.mark.parametrize(
    ("n", "views", "may_decline"),
    [
        pytest.param(24, {}, False, id="narrow"),
        pytest.param(12296, {}, False, id="wide"),
        pytest.param(4097, {}, False, id="odd"),
        pytest.param(40000, {}, False, id="split"),
        pytest.param(128, {"x": {"strides": (384, 1)}}, False, id="x-sliced"),
        pytest.param(128, {"y": {"strides": (132, 1), "offset": 4}}, False, id="y-sliced"),
        pytest.param(128, {"y": {"offset": 1}}, False, id="y-unaligned"),
        pytest.param(128, {"y": {"strides": (1, 5)}}, True, id="y-transposed"),
        pytest.param(77, {"x": {"offset": 1}}, False, id="short-odd-rows"),
    ],
)
def test_all_options_at_once(client, run, n, views, may_decline):
    options = {"out_dtype": "f32", "weight_offset": 1, "round_before_weight": True}
    options |= {"bias": "same", "residual": True}
    run(RmsNorm(client, (5, n), "bf16", "f32", views=views, **options), may_decline)


@each_dtype
@pytest.mark.parametrize(("weight", "bias"), [(None, "same"), ("same", "f32"), ("f32", "same")])
def test_bias(client, run, dtype, weight, bias):
    run(RmsNorm(client, (4, 1152), dtype, weight, bias=bias))


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_the_rounded_sum_is_what_is_normalised(client, run, dtype):
    """An f32 y is held to a bound that the unrounded sum would miss."""
    run(RmsNorm(client, (4, 1152), dtype, residual=True, out_dtype="f32"))


@pytest.mark.parametrize("memory", ["memfd", "device"])
@pytest.mark.parametrize("in_place", ["yes", "x", "residual"])
def test_in_place(client, run, in_place, memory):
    run(RmsNorm(client, (5, 896), "bf16", residual=True, in_place=in_place, memory=memory))


@pytest.mark.parametrize("in_place", ["no", "yes"])
def test_addends_with_gaps(client, run, in_place):
    views = {"bias": {"strides": (3,)}, "residual": {"strides": (1, 5)}, "x": {"strides": (300, 2)}}
    options = {"bias": "f32", "residual": True, "in_place": in_place}
    run(RmsNorm(client, (5, 128), "f16", views=views, **options), may_decline=True)
