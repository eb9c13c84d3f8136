"""Which grouped_gemm calls are refused, and how the others are told apart."""

import math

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
        ("m", "a", {"dtype": "DTYPE_E4M3"}, "a"),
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


def test_no_op_takes_e4m3_or_i32_values(client):
    for call in (GroupedGemm(client, **SMALL, dtype="f32"), RmsNorm(client, (4, 64))):
        for dtype in ("DTYPE_E4M3", "DTYPE_I32"):
            message = call.message()
            for tensor in message["tensors"]:
                if tensor["name"] in ("a", "b", "x", "weight", "y"):
                    tensor["dtype"] = dtype
            with pytest.raises(WireError, match=r"ERROR_INVALID.*'(a|x)'"):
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
