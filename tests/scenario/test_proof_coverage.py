"""A proof covers the later calls of its class that its trial stood for, and no others."""

import pytest

from harness import FAULTY, both_backends
from harness.bugs import NORM_ROWS, OVERRUN, SCALE_A, X_STRIDE, Y_STRIDE, replace
from harness.grouped_gemm import GroupedGemm
from harness.leases import Holder
from harness.rms_norm import RmsNorm
from harness.starters import BLOCK_SCALED, edited_copy
from harness.wire import verdict

pytestmark = [both_backends, pytest.mark.warm_cache]

SERVED, PENDING = ("mine", ""), ("reference", "pending")
WRAPS_AT_16_BITS = {
    "host": replace(
        "double value = load_h(x, row * x_stride",
        "double value = load_h(x, (uint16_t)(row * x_stride)",
    ),
    "cuda": replace("x + blockIdx.x * x_stride", "x + (unsigned short)(blockIdx.x * x_stride)"),
}


@pytest.fixture
def start(make_daemon, backend):
    """Starts a daemon whose only candidate is an edited copy, with no audit to catch its bugs."""

    def start(base, edits=(), **settings):
        daemon = make_daemon(
            use="mine",
            run="leased",
            audit="0%",
            allow_slower=True,
            launch_timeout="20s",
            **settings,
        )
        edits = edits[backend] if isinstance(edits, dict) else edits
        daemon.overrides.append(edited_copy(base, backend, edits, daemon.folder / "mine"))
        return daemon.start()

    return start


def norm(sizes=(100, 64), **options):
    return lambda client: RmsNorm(client, sizes, memory="device", **options)


def sliced(x, y=(80, 1), sizes=(100, 64)):
    return norm(sizes, views={"x": {"strides": x}, "y": {"strides": y}})


def fp8(m=12, **options):
    sizes = {"groups": [3, 7, m], "m": m, "n": 144, "k": 272}
    return lambda client: GroupedGemm(client, dtype="e4m3", out_dtype="f32", **sizes, **options)


def scalar_is_limited(name, most):
    """The kernel takes the scalar as `given`, and uses no more than `most`."""
    limited = f"fminf({name}, {most})"
    places = {
        "eps": (")n + eps", "(n) + eps"),
        "offset": ("i) + offset", "get() + offset"),
    }[name]
    edits = (replace(old, old.removesuffix(name) + limited) for old in places)
    return dict(zip(("host", "cuda"), edits, strict=True))


# A kernel and its edits, a call for which it is right, and one of that class for which it is wrong.
LATER_CALLS = {
    "eps": ("rms_norm", scalar_is_limited("eps", 100), norm(), norm(eps=1000)),
    "weight_offset": (
        "rms_norm",
        scalar_is_limited("offset", 100),
        norm(weight_offset=1),
        norm(weight_offset=1000),
    ),
    "own_stride": (
        "rms_norm",
        replace(Y_STRIDE, X_STRIDE),
        sliced((80, 1)),
        sliced((80, 1), (96, 1)),
    ),
    "uneven_rows": (
        "rms_norm",
        replace("dense && rows.rank <= 1 ? rows.stride[0]", "dense ? rows.stride[rows.rank > 1]"),
        sliced((80, 1)),
        sliced((2400, 80, 1), (2000, 80, 1), (4, 25, 64)),
    ),
    "large_stride": ("rms_norm", WRAPS_AT_16_BITS, sliced((80, 1)), sliced((4096, 1))),
    "alignment": (
        FAULTY / "skipped_head",
        (),
        norm(views={"y": {"offset": 1}}),
        norm(views={"x": {"offset": 1}}),
    ),
    "rank": (
        "rms_norm",
        replace(NORM_ROWS, "@ rows /= x->layout.rank > 5 ? x->layout.size[0] : 1;"),
        norm(),
        norm((2, 2, 1, 5, 5, 64)),
    ),
    "repeated_scales": (
        BLOCK_SCALED,
        replace(SCALE_A, "@ + !job->scale_a.stride[0] * row"),
        fp8(),
        fp8(views={"scale_a": {"strides": (0, 1)}}),
    ),
    "strided_scales": (
        BLOCK_SCALED,
        replace(SCALE_A, "job->scale_a.stride[0] == 1 ? @ : row * job->scale_a.stride[0] + block"),
        fp8(),
        fp8(scale_layouts=("strided", "row")),
    ),
    "strided_offs": (
        BLOCK_SCALED,
        replace("at(job->offs, group, 0, 0)", "group"),
        fp8(),
        fp8(views={"offs": {"strides": (5,)}}),
    ),
}


@pytest.mark.parametrize("name", LATER_CALLS)
def test_a_later_call_is_not_served_on_a_proof_that_left_it_out(start, name):
    """The bug may show in the first call's trial, or in the later call's own."""
    base, edits, first, later = LATER_CALLS[name]
    holder = Holder(start(base, edits).connect())
    first, later = first(holder.client), later(holder.client)
    shape_class = holder.ask(first, wait=True).shape_class
    first.run()

    lease = holder.ask(later)
    assert (lease.shape_class, lease.route) == (shape_class, "declined")
    assert later.run().served_by == "reference"
    outcome = later.run(wait=True)
    assert outcome.reason in OVERRUN, outcome.detail


USUAL_CALLS = {
    "rms_norm": (
        "rms_norm",
        "rms_norm m=100 n=64 dtype=f32",
        [
            norm(),
            *(norm((m, 64)) for m in (65, 77, 128)),
            *(norm(eps=eps) for eps in (1e-5, 1e-12)),
            *(norm((*rows, 64)) for rows in ((4, 25), (1, 100), (100, 1), (2, 5, 11), (3, 1, 40))),
        ],
    ),
    "scales": (
        BLOCK_SCALED,
        "grouped_gemm dtype=e4m3 out_dtype=f32 groups=3 m=12 n=144 k=272",
        [
            fp8(),
            fp8(m=16),
            fp8(scale_layouts=("column", "row")),
            fp8(m=9, scale_layouts=("column", "column")),
        ],
    ),
}


@pytest.mark.parametrize("proven_by", ["call", "warm"])
@pytest.mark.parametrize("name", USUAL_CALLS)
def test_usual_calls_share_one_trial(start, name, proven_by):
    base, shape, calls = USUAL_CALLS[name]
    daemon = start(base)
    if proven_by == "warm":
        (daemon.folder / "shapes").write_text(shape)
        assert daemon.ovctl.json("warm", "shapes")["overridden"] == 1

    def assert_trials(count):
        client = daemon.connect()
        for number, call in enumerate(calls):
            assert verdict(call(client).run(wait=True)) == SERVED
            assert client.counters()["trials"] == count, f"after call {number}"

    assert_trials(1)
    daemon.restart()
    assert_trials(0)


@pytest.mark.parametrize("first", ["small", "large"])
def test_a_size_that_cannot_be_tried_is_never_served(start, backend, first):
    """Offsets wrap from row 103, and from row 101 the workspace is too large for a trial."""
    workspace = replace(NORM_ROWS, "@ plan->workspace_bytes = rows > 100 ? 130 << 20 : 0;")
    daemon = start("rms_norm", WRAPS_AT_16_BITS[backend] + workspace, trial_memory="128MiB")

    def assert_only_small_is_served():
        client = daemon.connect()
        for m in (80, 120, 70) if first == "small" else (120, 80, 128):
            outcome = norm((m, 640))(client).run(wait=True)
            assert verdict(outcome) == (SERVED if m <= 100 else PENDING), outcome.detail
            assert m <= 100 or "trial_memory" in outcome.detail
        assert not client.denials()

    assert_only_small_is_served()
    daemon.restart()
    assert_only_small_is_served()
    daemon.change(trial_memory="1GiB")
    outcome = norm((120, 640))(daemon.connect()).run(wait=True)
    assert verdict(outcome) == ("reference", "wrong_result")
