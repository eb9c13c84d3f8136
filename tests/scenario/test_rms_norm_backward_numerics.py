"""rms_norm_backward's references against float64."""

import itertools

import numpy as np
import pytest

from harness import both_backends, rms_norm
from harness.rms_norm_backward import Backward, exact

each_dtype = pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
ALL = {"dresidual": "same", "dbias": "same"}
OPERANDS = ["dy", "x", "rstd", "weight", "dresidual", "dx", "dweight", "dbias"]


@pytest.fixture
def shared_options():
    return {"use": "reference"}


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.connect()


def test_the_exact_answer_is_the_slope_of_the_forward_pass():
    random = np.random.default_rng(1)
    dy, x, along = random.standard_normal((3, 4, 8))
    # In eighths, so that adding a step to the weight is exact in float32.
    weight, weight_step = random.integers(1, 16, (2, 8)) / 8

    def loss(x, weight):
        return (rms_norm.exact(x, weight, weight_offset=1)[0] * dy).sum()

    answers = exact(dy, x, rms_norm.exact(x)[1], weight, weight_offset=1)
    slope = (loss(x + 1e-6 * along, weight) - loss(x - 1e-6 * along, weight)) / 2e-6
    assert (answers["dx"][0] * along).sum() == pytest.approx(slope)
    rise = loss(x, weight + weight_step) - loss(x, weight)
    assert answers["dweight"][0] @ weight_step == pytest.approx(rise)


@both_backends
@each_dtype
@pytest.mark.parametrize("wide", [None, "dy", "weight", "dweight", "dbias"])
def test_dtypes(client, dtype, wide):
    Backward(client, (4, 1152), dtype, **ALL | ({wide: "f32"} if wide else {})).run()


@both_backends
def test_every_choice_of_operands(client):
    names = ("weight", "dresidual", "dx", "dweight", "dbias")
    for choice in itertools.product(["same", None], repeat=len(names)):
        if any(choice[2:]):
            Backward(client, (150, 264), "bf16", **dict(zip(names, choice, strict=True))).run()


@both_backends
@pytest.mark.parametrize("offset", [1, -0.375])
def test_weight_offset(client, offset):
    Backward(client, (9, 520), weight_offset=offset).run()


@both_backends
@each_dtype
@pytest.mark.parametrize(
    "sizes",
    [
        (128,),
        (5, 1),
        (4099, 7),
        (70001, 9),
        (1031, 100),
        (2, 1, 3, 1, 2, 2, 3, 33),
        (131, 4097),
        (3, 16385),
        (2, 262147),
    ],
    ids=str,
)
def test_sizes(client, dtype, sizes):
    Backward(client, sizes, dtype, **ALL).run()


@both_backends
def test_every_row_is_written(client):
    Backward(client, (65536, 1, 128)).run()


@both_backends
@pytest.mark.parametrize("n", [1024, 4097])
@pytest.mark.parametrize("operand", OPERANDS)
def test_one_element_into_its_buffer(client, operand, n):
    Backward(client, (8, n), "bf16", **ALL, views={operand: {"offset": 1}}).run()


@both_backends
@pytest.mark.parametrize(
    ("operand", "view"),
    [
        ("x", {"strides": (6144, 128, 1)}),
        ("x", {"strides": (1, 4, 128)}),
        ("dy", {"strides": (0, 0, 0)}),
        ("dy", {"strides": (0, 131, 1)}),
        ("rstd", {"strides": (1, 5)}),
        ("rstd", {"sizes": (4, 32, 1)}),
        ("weight", {"strides": (3,)}),
        ("dresidual", {"strides": (128, 512, 1)}),
        ("dx", {"strides": (8192, 256, 2)}),
        ("dweight", {"strides": (2,)}),
        ("dbias", {"strides": (5,)}),
    ],
    ids=str,
)
def test_any_layout_gives_the_bits_of_its_contiguous_copy(client, operand, view):
    call = Backward(client, (4, 32, 128), "bf16", **ALL, views={operand: view})
    copy = Backward(client, (4, 32, 128), "bf16", **ALL)
    for name in call.inputs:
        copy.store(name, call.values(name))
    call.run()
    copy.run()
    assert call.bits() == copy.bits()


@both_backends
def test_both_branches_of_a_residual_may_share_dy(client):
    call = Backward(client, (8, 1024), "bf16")
    call.inputs["dresidual"] = call.inputs["dy"]
    call.run()


@both_backends
@pytest.mark.parametrize("sizes", [(3, 0, 2520), (0, 8), (5, 0), (0, 0)], ids=str)
def test_empty_tensors_give_zeros_under_the_default_policy(daemon, sizes):
    client = daemon.connect()
    call = Backward(client, sizes, "bf16", dresidual="same", dbias="f32")
    assert call.run(wait=True).served_by == "reference"
    assert not call.outputs["dweight"].bits().any()
    assert not call.outputs["dbias"].bits().any()
    Backward(client, (3, 2, 2520), "bf16").run()


@both_backends
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_gradient_spoils_only_its_row_and_column(client, value):
    call = Backward(client, (6, 300), **ALL)
    dy = call.values("dy")
    dy[2, 299] = value
    call.store("dy", dy)
    call.run()
    assert np.isfinite(call.values("dx")).sum() == 5 * 300
    assert np.isfinite(call.values("dweight")).sum() == 299


@both_backends
def test_a_long_sum_of_equal_terms_does_not_drift(client):
    call = Backward(client, (1000003, 2), dx=None, dweight=None, dbias="same")
    call.store("dy", np.full((call.m, call.n), 0.1))
    call.run()


@both_backends
def test_the_same_bits_on_every_run(client):
    call = Backward(client, (70, 20000), **ALL)
    call.run()
    first = call.bits()
    for _ in range(3):
        call.run_unchecked()
        assert call.bits() == first
