"""Which grouped_gemm calls are refused, and how the others are told apart."""

import math
import re

import pytest

from harness.grouped_gemm import FORMS, GroupedGemm
from harness.rms_norm import RmsNorm
from harness.wire import WireError, verdict

SMALL = {"groups": 3, "m": 16, "n": 24, "k": 32}


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.connect()


def changed(call, name, change):
    """The call's message with one tensor changed, or left out if `change` is None."""
    message = call.message()
    (tensor,) = [tensor for tensor in message["tensors"] if tensor["name"] == name]
    if change is None:
        message["tensors"].remove(tensor)
    else:
        tensor.update({"strides": [], **change})
    return message


def assert_refused(call, message, error):
    with pytest.raises(WireError, match=error):
        call.client.call(run=message)
    assert call.out.untouched()
    call.run()


@pytest.mark.parametrize(
    ("form", "name", "change", "named"),
    [
        *((form, name, None, name) for form in ("m", "masked") for name in ("a", "b", "out")),
        *((form, "offs", None, "offs|a|b") for form in ("m", "k", "n")),
        ("m", "a", {"sizes": [16, 31]}, "a|b"),
        ("m", "a", {"sizes": [32]}, "a"),
        ("m", "a", {"sizes": [1, 1, 16, 32]}, "a"),
        ("m", "b", {"sizes": [32]}, "b"),
        ("m", "b", {"sizes": [1, 3, 32, 24]}, "b"),
        ("m", "b", {"sizes": [2, 32, 24]}, "b|offs"),
        ("m", "b", {"dtype": "DTYPE_F16"}, "b"),
        ("m", "a", {"dtype": "DTYPE_E4M3"}, "b"),
        ("m", "a", {"dtype": "DTYPE_I32", "strides": [0, 1]}, "a"),
        ("m", "offs", {"sizes": [2]}, "b|offs"),
        ("m", "offs", {"sizes": [3, 1]}, "offs"),
        ("m", "offs", {"dtype": "DTYPE_F32"}, "offs"),
        ("m", "offs", {"name": "counts"}, "counts|a"),
        ("m", "out", {"sizes": [15, 24]}, "out"),
        ("m", "out", {"sizes": [16, 23]}, "out"),
        ("m", "out", {"sizes": [1, 16, 24]}, "out"),
        ("m", "out", {"dtype": "DTYPE_F16"}, "out"),
        ("m", "out", {"dtype": "DTYPE_E4M3"}, "out"),
        ("m", "out", {"strides": [0, 1]}, "out"),
        ("k", "b", {"sizes": [31, 24]}, "a|b"),
        ("k", "out", {"sizes": [2, 16, 24]}, "out|offs"),
        ("k", "out", {"sizes": [16, 24]}, "out"),
        ("n", "a", {"sizes": [2, 16, 32]}, "a|offs"),
        ("n", "out", {"sizes": [16, 23]}, "out"),
        ("batched", "b", {"sizes": [2, 32, 24]}, "a|b"),
        ("batched", "out", {"sizes": [2, 16, 24]}, "out"),
        ("masked", "counts", {"sizes": [4]}, "counts|a|b"),
        ("masked", "counts", {"dtype": "DTYPE_BF16"}, "counts"),
        ("masked", "counts", {"name": "offs"}, "offs"),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else None,
)
def test_wrong_tensor_is_refused_by_name(client, form, name, change, named):
    call = GroupedGemm(client, form=form, **SMALL)
    assert_refused(call, changed(call, name, change), f"ERROR_INVALID.*'({named})'")


@pytest.mark.parametrize(("form", "extra"), [("m", "counts"), ("masked", "offs")])
def test_offs_and_counts_exclude_each_other(client, form, extra):
    call = GroupedGemm(client, form=form, **SMALL)
    message = call.message()
    message["tensors"].append({**call.bounds.message(), "name": extra})
    assert_refused(call, message, "ERROR_INVALID.*'(offs|counts)'")


@pytest.mark.parametrize(
    ("form", "scaling", "name", "change", "error"),
    [
        ("m", "row", "scale_a", None, "'scale_a' is missing: e4m3 needs it"),
        ("m", "block", "scale_b", None, "'scale_b' is missing: e4m3 needs it"),
        ("m", "row", "scale_a", {"dtype": "DTYPE_BF16"}, "'scale_a' is bf16: expected f32"),
        ("m", "row", "scale_a", {"sizes": [15]}, "[16] for row scaling or [16, 3] for block"),
        ("m", "row", "scale_a", {"sizes": [1, 1, 16]}, "[16] for row scaling or"),
        ("m", "row", "scale_b", {"sizes": [3, 3, 2]}, "expected [3, 130] for row scaling"),
        ("m", "block", "scale_a", {"sizes": [16, 2]}, "[16, 3] for block scaling"),
        ("m", "block", "scale_b", {"sizes": [3, 2, 3]}, "expected [3, 3, 2] for block scaling"),
        ("k", "row", "scale_a", {"sizes": [3, 16]}, "[48] for row scaling or [16, 2] for block"),
        ("k", "row", "scale_b", {"sizes": [3, 130]}, "expected [390] for row scaling"),
        ("k", "block", "scale_b", {"sizes": [2, 2]}, "expected [2, 130] for block scaling"),
        ("n", "row", "scale_a", {"sizes": [3, 16, 1]}, "form n takes only row scaling"),
        ("n", "row", "scale_a", {"sizes": [16]}, "expected [3, 16] for row scaling"),
        ("masked", "block", "scale_a", {"sizes": [2, 16, 3]}, "[3, 16, 3] for block scaling"),
        ("m", "row", "out", {"dtype": "DTYPE_F16"}, "expected bf16 or f32"),
    ],
)
def test_wrong_scales_are_refused_with_the_right_sizes(client, form, scaling, name, change, error):
    sizes = SMALL | {"n": 130, "k": 300}
    call = GroupedGemm(client, form=form, **sizes, dtype="e4m3", scaling=scaling)
    assert_refused(call, changed(call, name, change), f"ERROR_INVALID.*{re.escape(error)}")


@pytest.mark.parametrize("name", ["scale_a", "scale_b"])
def test_only_e4m3_takes_scales(client, name):
    call, scaled = GroupedGemm(client, **SMALL), GroupedGemm(client, **SMALL, dtype="e4m3")
    message = call.message()
    message["tensors"].append(getattr(scaled, name).message())
    assert_refused(call, message, f"ERROR_INVALID.*'{name}' is only for e4m3, and a is bf16")


def test_no_op_takes_i32_values_or_e4m3_without_scales(client):
    for call in (GroupedGemm(client, **SMALL, dtype="f32"), RmsNorm(client, (4, 64))):
        for dtype in ("DTYPE_E4M3", "DTYPE_I32"):
            message = call.message()
            for tensor in message["tensors"]:
                if tensor["name"] in ("a", "b", "x", "weight", "y"):
                    tensor["dtype"] = dtype
            with pytest.raises(WireError, match=r"ERROR_INVALID.*'(a|x|scale_a)'"):
                client.call(run=message)


@pytest.mark.parametrize("name", ["x", "weight", "y", "rstd"])
@pytest.mark.parametrize("dtype", ["DTYPE_E4M3", "DTYPE_I32"])
def test_rms_norm_refuses_one_such_tensor(client, name, dtype):
    with pytest.raises(WireError, match=f"ERROR_INVALID.*'{name}'"):
        client.call(run=changed(RmsNorm(client, (4, 64)), name, {"dtype": dtype}))


@pytest.mark.parametrize("value", [2, -1, 0.5, math.nan, math.inf])
def test_accumulate_is_0_or_1(client, value):
    call = GroupedGemm(client, **SMALL, out_dtype="f32")
    message = call.message(scalars=[{"name": "accumulate", "value": value}])
    assert_refused(call, message, "ERROR_INVALID.*accumulate")
    call.finish(call.send(scalars=[{"name": "accumulate", "value": 0}]))


def test_accumulate_needs_an_f32_out(client):
    call = GroupedGemm(client, **SMALL)
    message = call.message(scalars=[{"name": "accumulate", "value": 1}])
    assert_refused(call, message, "ERROR_INVALID.*'out'")


@pytest.mark.parametrize("name", ["a", "b", "offs"])
def test_out_may_not_overlap_an_input(client, name):
    call = GroupedGemm(client, **SMALL, accumulate=True)
    message = changed(call, name, {"offset": call.out.message()["offset"]})
    assert_refused(call, message, "ERROR_INVALID.*overlaps")


@pytest.mark.parametrize("form", FORMS)
def test_groups_are_limited(client, form):
    call = GroupedGemm(client, form=form, groups=4097, m=1, n=1, k=1)
    with pytest.raises(WireError, match=r"ERROR_LIMIT.*4096"):
        call.run()
    assert call.out.untouched()


def test_the_host_has_only_the_reference(client):
    assert verdict(GroupedGemm(client, **SMALL).run(wait=True)) == ("reference", "unsupported")
    assert {"compiles": 0, "fallbacks": 0}.items() <= client.counters().items()
