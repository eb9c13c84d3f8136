"""Which prenorm_gemm calls are refused, and how ovctl describes and makes the others."""

import json
import struct

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import both_backends
from harness.prenorm_gemm import OP, Prenorm, assert_right
from harness.wire import WireError, attributes

DEFAULTS = {"m": 64, "n": 24, "k": 7168, "layout": "contiguous", "align": 16}


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.connect()


@pytest.fixture
def call(client):
    return Prenorm(client, 6, 4, 16)


def assert_refused(call, message, error):
    with pytest.raises(WireError, match=error):
        call.client.call(run=message)
    call.run_on("reference")


def changed(call, name, change):
    message = call.message()
    next(tensor for tensor in message["tensors"] if tensor["name"] == name).update(change)
    return message


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("a", {"dtype": "DTYPE_F16"}, "bf16"),
        ("a", {"sizes": [2, 3, 16]}, "two dimensions"),
        ("a", {"sizes": [16]}, "two dimensions"),
        ("b", {"dtype": "DTYPE_BF16"}, "f32"),
        ("b", {"sizes": [16, 4]}, r"\[N, K\], with a's K"),
        ("b", {"sizes": [4, 16, 1]}, r"\[N, K\], with a's K"),
        ("out", {"dtype": "DTYPE_BF16"}, "f32"),
        ("out", {"sizes": [4, 6]}, r"\[6, 4\]"),
        ("out", {"sizes": [24]}, r"\[6, 4\]"),
        ("sqr_sum", {"dtype": "DTYPE_BF16"}, "f32"),
        ("sqr_sum", {"sizes": [5]}, r"\[M\], one for each row"),
        ("sqr_sum", {"sizes": [6, 1]}, r"\[M\], one for each row"),
    ],
    ids=str,
)
def test_a_tensor_that_does_not_suit_is_named(call, name, change, expected):
    assert_refused(call, changed(call, name, change), f"tensor '{name}' is .*expected {expected}")


@pytest.mark.parametrize("name", ["a", "b", "out", "sqr_sum"])
def test_every_tensor_is_required(call, name):
    tensors = [tensor for tensor in call.message()["tensors"] if tensor["name"] != name]
    assert_refused(call, call.message(tensors=tensors), f"tensor '{name}' is missing")


def test_the_outputs_must_not_overlap(call):
    message = changed(call, "sqr_sum", {"offset": call.out.message()["offset"]})
    assert_refused(call, message, "'out' overlaps 'sqr_sum'")


def test_it_has_no_scalar(call):
    assert_refused(call, call.message(scalars=[{"name": "eps", "value": 1}]), "scalar 'eps'")


@pytest.mark.parametrize(
    ("views", "expected"),
    [
        ({}, {}),
        ({"a": {"strides": (72, 1)}}, {"layout": "sliced"}),
        ({"b": {"strides": (66, 1)}}, {"layout": "sliced", "align": 8}),
        ({"a": {"offset": 1}}, {"align": 2}),
        ({"out": {"strides": (1, 5)}}, {"layout": "strided"}),
        ({"sqr_sum": {"strides": (2,)}}, {"layout": "strided"}),
        ({"sqr_sum": {"offset": 1}}, {}),
    ],
    ids=str,
)
def test_a_call_has_the_shape_that_its_keys_give(start_daemon, views, expected):
    expected = DEFAULTS | {"m": 5, "n": 3, "k": 64} | expected
    client = start_daemon(rules=[{"name": "it", "match": {"op": OP, **expected}}]).connect()
    assert client.call(run=Prenorm(client, 5, 3, 64, **views).message()).rule == "it"
    keys = " ".join(f"{key}={value}" for key, value in expected.items())
    assert attributes(client.explain(keys, OP).shape) == expected


def test_defaults(client):
    assert attributes(client.explain("", OP).shape) == DEFAULTS


@both_backends
@pytest.mark.parametrize(
    ("keys", "sampled"),
    [
        ("", False),
        ("m=7 n=130 k=4097 align=2 layout=strided", False),
        ("m=9000 n=1 k=3 layout=sliced", False),
        ("m=2000", True),
        ("m=0", False),
        ("n=0", False),
        ("k=0", False),
    ],
)
def test_generated_inputs_pass_the_check(shared_daemon, keys, sampled):
    check = shared_daemon.ovctl.json("run", OP, *keys.split(), "--check")["check"]
    assert (check["ok"], check["sampled"]) == (True, sampled)


def save_inputs(path, call):
    """By hand, as numpy has no bf16."""
    header, data = {}, b""
    for tensor in call.inputs:
        span = [len(data), len(data := data + tensor.bits().tobytes())]
        dtype = tensor.dtype.upper()
        header[tensor.name] = {"dtype": dtype, "shape": tensor.sizes, "data_offsets": span}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_files(shared_daemon, call, tmp_path):
    save_inputs(tmp_path / "in", call)
    shared_daemon.ovctl("run", OP, "--in", tmp_path / "in", "--out", tmp_path / "out", "--check")
    got = {name: np.float64(values) for name, values in load_file(tmp_path / "out").items()}
    assert_right(call.a.values(), call.b.values(), **got, tf32=False)
