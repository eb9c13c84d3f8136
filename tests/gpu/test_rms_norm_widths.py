"""rms_norm.cuda serves rows of every width with every option, and is right."""

import itertools

import pytest

from harness.rms_norm import RmsNorm
from harness.tensor import TOLERANCE
from harness.wire import verdict

pytestmark = pytest.mark.gpu

WIDTHS = {
    "narrow": [1, 2, 3, 8, 17, 40, 64, 96, 100, 128, 200, 255, 256, 384, 512],
    "odd": [257, 769, 1001, 1023, 1026, 2047, 2052, 3001, 4095, 4099, 7170, 8191, 12289, 16385],
    "common": [768, 896, 1024, 1536, 2048, 2304, 2880, 3584, 4096, 5120, 7168, 8192, 12288, 16384],
    "wide": [20000, 32767, 32768, 32776, 49152, 65536, 65537, 98304, 131071, 131072, 200000],
    "widest": [262143, 262144, 262152, 300001, 524288, 1048576, 1048583, 4194304],
}
# Their number is prime to that of the dtypes, so each meets every dtype.
OPTIONS = [
    {},
    {"residual": True},
    {"weight": "f32", "bias": "same"},
    {"residual": True, "in_place": "yes"},
    {"weight": None, "rstd": False},
    {"weight": "f32", "out_dtype": "f32", "round_before_weight": True},
    {"residual": True, "bias": "f32", "weight_offset": 1},
    {"in_place": "yes", "weight": None, "bias": "same"},
    {"residual": True, "in_place": "residual", "out_dtype": "f32"},
    {"residual": True, "in_place": "x", "round_before_weight": True},
]
ELEMENTS = 400_000


def views_of(n, turn):
    gaps = [
        {"x": {"offset": 1}, "bias": {"offset": 3}},
        {"x": {"strides": (n + 8, 1)}, "y": {"strides": (n + 16, 1)}},
        {"x": {"strides": (n + 3, 1)}, "residual": {"strides": (n + 5, 1), "offset": 1}},
    ]
    return ([{}] * 4 + gaps)[turn % 7]


@pytest.fixture
def shared_options():
    """A few rows are no measure of speed."""
    return {"allow_slower": True}


@pytest.mark.parametrize("kind", WIDTHS)
def test_widths(shared_daemon, kind):
    client, calls = shared_daemon.connect(), {}
    for turn, n in enumerate(itertools.chain(*WIDTHS.values())):
        if n in WIDTHS[kind]:
            sizes = (min(ELEMENTS // n + 2, 1031), n)
            dtype, options = list(TOLERANCE)[turn % 3], OPTIONS[turn % len(OPTIONS)]
            call = RmsNorm(client, sizes, dtype, views=views_of(n, turn), **options)
            calls[f"{sizes} {dtype} {options} {views_of(n, turn)}"] = call

    # The first pass starts all the compiles at once, and checks the reference meanwhile.
    for wait, (name, call) in itertools.product((False, True), calls.items()):
        print(name)
        outcome = call.run(wait=wait)
        assert not wait or verdict(outcome) == (shared_daemon.shipped, ""), outcome.detail
