"""Which rms_norm_backward calls are refused, and how ovctl describes and makes the others."""

import math

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import both_backends
from harness.rms_norm_backward import OP, Backward, assert_gradient, exact
from harness.wire import WireError, attributes

DEFAULTS = {
    "m": 64,
    "n": 4096,
    "dtype": "bf16",
    "weight": "bf16",
    "layout": "contiguous",
    "align": 16,
    "dy_dtype": "bf16",
    "weight_offset": "no",
    "dresidual": "no",
    "dx": "yes",
    "dweight": "bf16",
    "dbias": "none",
}


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.connect()


@pytest.fixture
def call(client):
    return Backward(client, (3, 4, 16), "bf16", dresidual="same", dbias="f32")


def assert_refused(call, message, error):
    with pytest.raises(WireError, match=error):
        call.client.call(run=message)
    call.run()


def without(call, *names):
    message = call.message()
    return message | {"tensors": [t for t in message["tensors"] if t["name"] not in names]}


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("dy", {"sizes": [12, 16]}, "x's sizes, in its dtype or f32"),
        ("dy", {"dtype": "DTYPE_F16"}, "x's sizes, in its dtype or f32"),
        ("dy", {"dtype": "DTYPE_E4M3"}, "f32, f16, bf16"),
        ("rstd", {"sizes": [12]}, "f32, with x's last size left out or 1"),
        ("rstd", {"dtype": "DTYPE_BF16"}, "f32, with x's last size left out or 1"),
        ("weight", {"sizes": [15]}, "one row of x"),
        ("weight", {"dtype": "DTYPE_F16"}, "one row of x"),
        ("dresidual", {"sizes": [3, 4, 8]}, "x's dtype and sizes"),
        ("dresidual", {"dtype": "DTYPE_F16"}, "x's dtype and sizes"),
        ("dx", {"sizes": [4, 3, 16]}, "x's dtype and sizes"),
        ("dx", {"dtype": "DTYPE_F16"}, "x's dtype and sizes"),
        ("dweight", {"sizes": [1, 16]}, "one row of x"),
        ("dbias", {"dtype": "DTYPE_F16"}, "one row of x"),
    ],
    ids=str,
)
def test_a_tensor_that_does_not_suit_x_is_named(call, name, change, expected):
    message = call.message()
    next(tensor for tensor in message["tensors"] if tensor["name"] == name).update(change)
    assert_refused(call, message, f"tensor '{name}' is .*expected {expected}")


@pytest.mark.parametrize("name", ["dy", "x", "rstd"])
def test_a_missing_input(call, name):
    assert_refused(call, without(call, name), f"tensor '{name}' is missing")


def test_no_output(call):
    assert_refused(call, without(call, *call.outputs), "at least one of dx, dweight and dbias")


@pytest.mark.parametrize("name", ["dy", "x", "dresidual"])
def test_nothing_is_in_place(call, name):
    message = without(call, "dx")
    message["tensors"].append(call.inputs[name].message() | {"name": "dx"})
    assert_refused(call, message, f"'dx' overlaps '{name}'")


def test_a_bad_weight_offset(call):
    def offset(value):
        return {"scalars": [{"name": "weight_offset", "value": value}]}

    assert_refused(call, call.message() | offset(math.inf), "expected a finite number")
    assert_refused(call, without(call, "weight") | offset(1), "there is no weight")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {}),
        ({"dy": "f32", "weight": None}, {"dy_dtype": "f32", "weight": "none"}),
        ({"dx": None, "dbias": "f32"}, {"dx": "no", "dbias": "f32"}),
        ({"dresidual": "same", "dweight": None}, {"dresidual": "yes", "dweight": "none"}),
        ({"weight_offset": 0.5}, {"weight_offset": "yes"}),
        ({"views": {"dy": {"strides": (68, 1)}}}, {"layout": "sliced", "align": 8}),
        ({"views": {"rstd": {"strides": (2,)}}}, {"layout": "strided"}),
        ({"views": {"dweight": {"offset": 1}}}, {"align": 2}),
        ({"views": {"rstd": {"offset": 1}}}, {}),
    ],
    ids=str,
)
def test_a_call_has_the_shape_that_its_keys_give(start_daemon, options, expected):
    expected = DEFAULTS | {"m": 5, "n": 64} | expected
    client = start_daemon(rules=[{"name": "it", "match": {"op": OP, **expected}}]).connect()
    assert Backward(client, (5, 64), "bf16", **options).run().rule == "it"
    keys = " ".join(f"{key}={value}" for key, value in expected.items())
    assert attributes(client.explain(keys, OP).shape) == expected


def test_defaults(client):
    assert attributes(client.explain("", OP).shape) == DEFAULTS


@both_backends
@pytest.mark.parametrize(
    "keys",
    [
        "m=300 n=520 dtype=f16 dbias=f16 dresidual=yes",
        "m=7 n=4097 dtype=f32 align=4 layout=strided weight_offset=-0.5",
        "m=9000 n=3 dy_dtype=f32 weight=none dweight=f32 dx=no layout=sliced",
        "m=0 dbias=f32",
    ],
)
def test_generated_inputs_pass_the_check(shared_daemon, keys):
    assert shared_daemon.ovctl.json("run", OP, *keys.split(), "--check")["check"]["ok"]


@pytest.mark.parametrize(
    ("keys", "outputs"),
    [("", {"dx", "dweight"}), ("dx=no dweight=none dbias=f32", {"dbias"})],
)
def test_files(shared_daemon, tmp_path, keys, outputs):
    sizes = {"dy": (6, 40), "x": (6, 40), "rstd": (6, 1), "weight": (40,)}
    random = np.random.default_rng(1)
    inputs = {name: random.standard_normal(size, np.float32) for name, size in sizes.items()}
    save_file(inputs, tmp_path / "in")
    shared_daemon.ovctl(
        "run", OP, "--in", tmp_path / "in", "--out", tmp_path / "out", *keys.split()
    )
    got = load_file(tmp_path / "out")
    answers = exact(**{name: np.float64(values) for name, values in inputs.items()})
    assert set(got) == outputs
    for name in outputs:
        assert_gradient(got[name], answers[name], "f32", name)
