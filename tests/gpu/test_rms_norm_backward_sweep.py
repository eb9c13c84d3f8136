"""rms_norm_backward.cuda on every kind of shape and option, against float64."""

import numpy as np
import pytest

from harness import PATIENCE_S
from harness.rms_norm_backward import OP, SHIPPED, Backward, assert_gradient, exact
from harness.tensor import from_bits, to_bits
from harness.wire import verdict

pytestmark = pytest.mark.gpu

ALL = {"dresidual": "same", "dbias": "same"}
OPERANDS = ("dy", "x", "rstd", "weight", "dresidual", "dx", "dweight", "dbias")
QKV = {"x": {"strides": (6144, 128, 1)}}


def case(sizes, dtype="bf16", **options):
    return {"sizes": sizes, "dtype": dtype, **options}


def shifted(*names, by=1):
    return {name: {"offset": by} for name in names}


def spaced(**strides):
    return {name: {"strides": value} for name, value in strides.items()}


FAMILIES = {
    "narrow": [
        case((5, 1), "f32"),
        case((4099, 7), "f16", **ALL),
        case((70001, 8)),
        case((1031, 33), "f32", dbias="same"),
        case((3000, 64), "f16"),
        case((2049, 100), **ALL),
        case((16385, 1, 128), "f32"),
        case((515, 255)),
    ],
    "models": [
        case((4096,)),
        case((777, 896), "f16"),
        case((4, 1152), weight="f32", dweight="f32"),
        case((300, 2880)),
        case((401, 4096), **ALL),
        case((150, 5120), "f32"),
        case((140, 7168), "f16"),
        case((67, 12288)),
    ],
    "odd": [
        case((8, 4097)),
        case((270, 1001), "f16", **ALL),
        case((33, 8191), "f32"),
        case((19, 2050), dy="f32"),
        case((8, 1024), views=shifted("x")),
        case((8, 1024), views=shifted("dy", "weight")),
        case((8, 1024), "f32", views=shifted("dx", "dweight")),
        case((8, 4097), **ALL, views=shifted(*OPERANDS)),
        # Late in a cache line, and with threads to spare after the last row.
        case((4225, 1001), dbias="f32", views=shifted("dy", "x", by=1001)),
        case((7, 100), dbias="f32", views=shifted("dy", "x", by=8)),
    ],
    "sliced": [
        case((4, 32, 128), views=QKV),
        case((50, 1024), views=spaced(x=(1027, 1))),
        case((50, 1024), "f16", views=spaced(dy=(3072, 1), dx=(1040, 1))),
        case((50, 520), "f32", **ALL, views=spaced(dresidual=(521, 1))),
        case((50, 2048), views=spaced(dy=(0, 1))),
        case((3, 5, 256), views=spaced(x=(256, 768, 1), dy=(2048, 264, 1))),
        case((6, 40000), views=spaced(x=(40003, 1))),
    ],
    "wide": [
        case((35, 16384), "f32"),
        case((17, 32768)),
        case((9, 32769), "f16", **ALL),
        case((37, 65536)),
        case((5, 100003), "f32", dbias="same"),
        case((6, 131072), "f16", dy="f32"),
        case((5, 262144), **ALL),
        case((3, 262144), "f32"),
        case((1, 262143), weight=None, dweight=None),
    ],
    "options": [
        case((200, 1024), weight=None, dweight=None),
        case((200, 1024), weight=None, dweight="f32"),
        case((200, 1024), dweight=None, dbias="f32"),
        case((200, 1024), dx=None),
        case((200, 1024), "f16", dx=None, dweight=None, **ALL),
        case((200, 1024), "f16", dweight=None, dresidual="same"),
        case((200, 2304), weight_offset=1),
        case((200, 2304), "f32", weight_offset=-0.375, **ALL),
        case((200, 4096), dy="f32", weight="f32", dweight="f32", dbias="same"),
        case((200, 4096), "f16", weight="f32", dbias="f32"),
    ],
}


@pytest.fixture
def shared_options():
    return {"allow_slower": True}


@pytest.fixture
def client(shared_daemon):
    client = shared_daemon.connect()
    # A call can find the trials of its whole family ahead of its own.
    client.socket.settimeout(4 * PATIENCE_S)
    return client


def assert_served(call):
    outcome = call.run(wait=True)
    assert verdict(outcome) == (SHIPPED, ""), outcome.detail


@pytest.mark.parametrize("family", FAMILIES)
def test_it_serves_is_right_and_repeats(client, family):
    calls = [Backward(client, **options) for options in FAMILIES[family]]
    # These wait for nothing, so that the compiles overlap.
    for call in calls:
        call.run_unchecked()
    for options, call in zip(FAMILIES[family], calls, strict=True):
        print(options)
        assert_served(call)
        first = call.bits()
        for _ in range(3):
            assert call.run_unchecked().served_by == SHIPPED
            assert [name for name, bits in call.bits().items() if bits != first[name]] == []


def test_a_slice_of_qkv_is_as_its_contiguous_copy(client):
    sliced, copy = (Backward(client, (4, 32, 128), "bf16", views=views) for views in (QKV, None))
    assert_served(sliced)
    assert_served(copy)
    assert sliced.bits() == copy.bits()


def test_both_branches_of_a_residual_may_share_dy(client):
    call = Backward(client, (401, 4096), "bf16", **ALL)
    call.inputs["dresidual"] = call.inputs["dy"]
    assert_served(call)


def test_one_huge_row(shared_daemon):
    keys = ("m=1", "n=268435456", "weight=none")
    assert shared_daemon.ovctl.json("run", OP, *keys, "--check")["check"]["ok"]


def test_rows_past_two_to_the_31_elements(client):
    m, n, edge = 4194305, 512, 256
    operands = {
        "dy": ("f16", (m, n)),
        "x": ("f16", (m, n)),
        "rstd": ("f32", (m, 1)),
        "dx": ("f16", (m, n)),
        "dweight": ("f32", (n,)),
        "dbias": ("f32", (n,)),
    }
    row_bytes = {
        name: to_bits(np.zeros(sizes[-1]), dtype).nbytes
        for name, (dtype, sizes) in operands.items()
    }
    # New buffers hold zeros, so only the rows that are written below count in the sums.
    buffers = {
        name: client.device_buffer(row_bytes[name] * (m if len(sizes) == 2 else 1))
        for name, (_, sizes) in operands.items()
    }
    tensors = [
        {
            "name": name,
            "buffer": buffers[name].id,
            "dtype": f"DTYPE_{dtype.upper()}",
            "sizes": sizes,
        }
        for name, (dtype, sizes) in operands.items()
    ]
    # A 32-bit index wraps at 2^31 bytes, in the middle, or at 2^31 elements, in the last row.
    starts = (0, (m - edge) // 2, m - edge)

    def places(name):
        """The offset and size of each part of an operand that the test looks at."""
        size = row_bytes[name]
        has_rows = len(operands[name][1]) == 2
        return [(row * size, edge * size) for row in starts] if has_rows else [(0, size)]

    def read(name):
        dtype, sizes = operands[name]
        raw = np.concatenate([buffers[name].memory.read(size, at) for at, size in places(name)])
        return from_bits(raw.view(to_bits([], dtype).dtype), dtype).reshape(-1, sizes[-1])

    def scramble(*names):
        for name in names:
            dtype = operands[name][0]
            for at, size in places(name):
                count = size // to_bits([], dtype).itemsize
                buffers[name].memory.write(to_bits(random.standard_normal(count), dtype), at)

    random = np.random.default_rng(1)
    scramble("dy", "x", "rstd")
    answers = exact(read("dy"), read("x"), read("rstd"))
    for flag, expected in (("wait", (SHIPPED, "")), ("reference", ("reference", "policy"))):
        scramble(*answers)
        assert verdict(client.call(run={"op": OP, "tensors": tensors, flag: True})) == expected
        for name, answer in answers.items():
            assert_gradient(read(name), answer, operands[name][0], name)
