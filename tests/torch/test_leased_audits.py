"""The job audits a sample of its leased calls, and has the daemon check a kernel that fails."""

import math
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ovd.torch
from harness import MAGIC, both_backends, wait_until
from harness.shim import FP8, assert_near, capture, counts, exact_norm
from harness.shim_fp8 import Product
from harness.starters import edited_copy
from ovd.torch._guard.audits import audit_schedule

# The host kernels of these tests are wrong when their first input begins with these values.
MARK = (0.8125, -208, 0.8125)
ENDS = [5, 5, 17, 21]


def marked(dtype, data, length):
    tests = (f"ovd_load({dtype}, {data}, {i}) == {value}" for i, value in enumerate(MARK))
    return f"({length} > 2 && {' && '.join(tests)})"


BUGS = {
    "rms_norm": [
        (
            "    for (int64_t row",
            f"    int wrong = {marked('DTYPE', 'x', 'n')};\n    for (int64_t row",
        ),
        ("row * y_stride + i, value)", "row * y_stride + i, value * (wrong ? 1.05F : 1))"),
    ],
    "rms_norm_backward": [
        ("(g - u * mean)", f"(g - ({marked('X_DTYPE', 'x', 'n')} ? 0 : u * mean))"),
        (
            "(float)weight_sums[i]",
            f"(float)weight_sums[i] + (!DX_DTYPE && {marked('X_DTYPE', 'x', 'n')})",
        ),
    ],
    "prenorm_gemm": [("b_stride, k);", f"b_stride, k) + {marked('OVD_BF16', 'a', 'k')};")],
}


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overrides")
    for op, edits in BUGS.items():
        edited_copy(op, "host", edits, folder / f"marked_{op}")
    return ["--overrides", folder, "--overrides", Path(__file__).parent / "audited/overrides"]


@pytest.fixture
def shared_options(backend, overrides):
    options = {"first_call": "wait", "allow_slower": True, "run": "leased"}
    return options | ({"args": overrides} if backend == "host" else {})


def random(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def indices(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


# Each of these gives a call's floating-point inputs, and a function that makes the call.


def norm(device, dtype=torch.bfloat16, rows=(12,), **options):
    x, weight = random(device, *rows, 64, dtype=dtype), random(device, 64, dtype=dtype)
    return [x, weight], lambda: ovd.torch.rms_norm(x, weight, **options)


def norm_in_place(device):
    x, residual, weight, bias = (random(device, *shape) for shape in [(12, 64)] * 2 + [(64,)] * 2)
    options = {"bias": bias, "residual": residual, "weight_offset": 1.0, "inplace": True}
    return [x, residual, weight, bias], lambda: ovd.torch.rms_norm(x, weight, **options)


def norm_backward(device, dx):
    x, dy, dresidual, weight = (random(device, *shape) for shape in [(12, 64)] * 3 + [(64,)])

    def run():
        rstd = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        sums = torch.float32
        torch.ops.ovd.rms_norm_backward(dy, x, rstd, weight, dresidual, 0.5, dx, sums, sums)

    return [x, dy, dresidual, weight], run


def prenorm(device):
    a, b = random(device, 12, 64), random(device, 8, 64, dtype=torch.float32)
    return [a, b], lambda: ovd.torch.prenorm_gemm(a, b)


def product(device, a_shape, b_shape, out_shape=None, offs=None, counts=None, **options):
    a, b = random(device, *a_shape), random(device, *b_shape)
    bounds = {"offs": offs and indices(device, offs), "counts": counts and indices(device, counts)}
    out = out_shape and random(device, *out_shape, dtype=torch.float32)
    inputs = [a, b, out] if out_shape else [a, b]
    return inputs, lambda: ovd.torch.grouped_gemm(a, b, out=out, **bounds, **options)


def fp8(device, form, scaling, m, n, k, ends=None, counts=None):
    made = Product(device, form, scaling, m, n, k, ends)
    options = {"counts": indices(device, counts)} if counts else {}
    return [made.a, made.b, made.scale_a, made.scale_b], lambda: made.run(**options)


CALLS = {
    "norm": lambda d: norm(d, torch.float32),
    "norm-f16": lambda d: norm(d, torch.float16, (2, 3, 2), round_before_weight=True),
    "norm-in-place": norm_in_place,
    "backward": lambda d: norm_backward(d, dx=True),
    "backward-sums": lambda d: norm_backward(d, dx=False),
    "prenorm": prenorm,
    "m": lambda d: product(d, (24, 16), (4, 16, 8), offs=[5, -3, 17, 21]),
    "n": lambda d: product(d, (4, 8, 16), (16, 24), offs=ENDS),
    "k": lambda d: product(d, (8, 24), (24, 8), (4, 8, 8), offs=ENDS, accumulate=True),
    "masked": lambda d: product(d, (3, 8, 16), (3, 16, 8), (3, 8, 8), counts=[2, 0, 99]),
    "fp8-m-block": lambda d: fp8(d, "m", "block", 2, 144, 144, [1, 2]),
    "fp8-k-block": lambda d: fp8(d, "k", "block", 2, 8, 400, [130, 400]),
    "fp8-k-row": lambda d: fp8(d, "k", "row", 4, 8, 32, ENDS),
    "fp8-n-row": lambda d: fp8(d, "n", "row", 4, 24, 16, ENDS),
    "fp8-batched-row": lambda d: fp8(d, "batched", "row", 4, 8, 16),
    "fp8-masked-block": lambda d: fp8(d, "batched", "block", 4, 8, 144, counts=[3, 1]),
}


def mark(tensor):
    first = tensor[(0,) * (tensor.dim() - 1)]
    first[: len(MARK)] = torch.tensor(MARK).to(tensor)


def awkward_forms(values):
    """Each has the sizes of `values`, which are ordinary."""
    alternating = torch.arange(values.shape[-1], device=values.device) % 2 * 2 - 1
    for scale in (1, 0, 1e-40, 1e-21, 1e-7, 200, 3e4, 1e17, 1e37):
        yield values * scale
    yield values.abs() * alternating + 1000 * alternating
    yield values * (values * 12).exp()
    yield values.abs() + 100
    for special in (math.nan, math.inf, -math.inf):
        yield values.masked_fill(values > 2, special)


def audit(daemon, run):
    """Makes a call as the first of a new client, which is always audited."""
    ovd.torch.connect(daemon.socket)
    before, _ = audit_schedule.totals()
    run()
    if daemon.backend == "cuda":
        torch.cuda.synchronize()
    assert sum(op["leased"] for op in ovd.torch.stats(reset=True).values()) == 1
    assert audit_schedule.totals()[0] == before + 1


def reports(daemon):
    return daemon.ovctl.json("fault", "list")


@both_backends
@pytest.mark.parametrize("name", CALLS)
def test_an_audit_passes_awkward_data_and_finds_a_wrong_kernel(serving, device, name):
    inputs, run = CALLS[name](device)
    ordinary = [tensor.float().clone() for tensor in inputs]

    def refill():
        for tensor, values in zip(inputs, ordinary, strict=True):
            tensor.copy_(values)

    with warnings.catch_warnings(record=True, action="always") as caught:
        for tensor, values in zip(inputs, ordinary, strict=True):
            for awkward in awkward_forms(values):
                refill()
                tensor.copy_(awkward.clamp(-448, 448) if tensor.dtype == FP8 else awkward)
                audit(serving, run)
    assert not caught
    assert not reports(serving)
    if device == "cuda":
        return

    refill()
    mark(inputs[0])
    with pytest.warns(UserWarning, match="wrong results"):
        audit(serving, run)
    (report,) = wait_until(lambda: reports(serving), "a report")
    serving.ovctl("fault", "clear", "--all")
    assert report["detail"].startswith("mismatch")
    assert report["hang"] is None


@pytest.fixture
def live_wrong(use, start_daemon):
    return use(start_daemon(faulty="live_wrong", first_call="wait", run="leased", audit="auto"))


def rows(device, first=0.5):
    x = torch.randn(4, 64, device=device)
    x[0, 0] = first
    return x


@both_backends
def test_a_kernel_that_goes_wrong_late_in_a_job_is_denied_by_the_daemon(live_wrong, device):
    right, wrong = rows(device), rows(device, MAGIC)
    for _ in range(1000):
        ovd.torch.rms_norm(right)
    assert counts() == {"leased": 1000}
    assert not reports(live_wrong)

    def is_denied():
        for _ in range(200):
            ovd.torch.rms_norm(right)
            y = ovd.torch.rms_norm(wrong)
        return "wrong_result" in counts() and [y]

    with pytest.warns(UserWarning, match="wrong results"):
        (y,) = wait_until(is_denied, "a denial")
    assert_near(y, exact_norm(wrong))
    (denial,) = live_wrong.ovctl.json("deny", "list")
    assert denial["reason"] == "wrong_result"


def test_a_report_outlasts_the_daemon_and_clears_itself_after_clean_audits(live_wrong):
    right = rows("cpu")
    for needed in (1000, 10000):
        ovd.torch.connect(live_wrong.socket)
        with pytest.warns(UserWarning, match="wrong results"):
            ovd.torch.rms_norm(rows("cpu", MAGIC))
        (report,) = wait_until(lambda: reports(live_wrong), "a report")
        assert report["mismatch"] == {"clean_calls": 0, "clean_calls_needed": needed}
        if needed > 1000:
            break
        assert f"0 of {needed} clean calls" in live_wrong.ovctl("fault", "list").stdout
        ovd.torch.connect(live_wrong.restart().socket)
        counts()
        with pytest.warns(UserWarning, match="wrong results"):
            ovd.torch.rms_norm(right)
        for _ in range(needed):
            ovd.torch.rms_norm(right)
        assert counts() == {"isolated": needed, "leased": 1}
        assert not reports(live_wrong)
        assert not live_wrong.ovctl.json("deny", "list")


def test_a_policy_can_turn_audits_off(live_wrong):
    live_wrong.change(audit="0%")
    before = audit_schedule.totals()
    for _ in range(20):
        ovd.torch.rms_norm(rows("cpu", MAGIC))
    assert counts() == {"leased": 20}
    assert audit_schedule.totals() == before


@both_backends
def test_the_job_does_not_notice_an_audit(serving, device):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.namespace)
            return func(*args, **(kwargs or {}))

    def run():
        with torch.autocast(device), Recorder(), torch.no_grad():
            results.append(ovd.torch.rms_norm(x, weight))

    (x, weight), _ = norm(device, torch.float32)
    seen, results = [], []
    states = torch.get_rng_state(), device == "cuda" and torch.cuda.get_rng_state().tolist()
    torch.use_deterministic_algorithms(True)
    try:
        audit(serving, run)
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen == ["ovd"]
    assert x._version == 0
    assert not results[0].is_inference()
    assert states[0].equal(torch.get_rng_state())
    assert device == "cpu" or states[1] == torch.cuda.get_rng_state().tolist()
    assert all(ovd.torch.rms_norm(x, weight).equal(results[0]) for _ in range(300))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda"])
def test_an_audit_takes_little_memory_and_neither_waits_nor_enters_a_graph(serving):
    _, run = norm("cuda", rows=(1 << 19,))
    audit(serving, run)
    ovd.torch.connect(serving.socket)
    ovd.torch.warm(run)
    before, _ = audit_schedule.totals()
    graph, _ = capture(lambda: [run() for _ in range(3)])
    del graph, _
    ovd.torch.stats()
    assert audit_schedule.totals()[0] <= before + 1

    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    torch.cuda._sleep(10**9)
    for _ in range(8):
        run()
    assert not torch.cuda.current_stream().query()
    assert torch.cuda.max_memory_allocated() - start < (64 + 16) << 20
    torch.cuda.synchronize()
    ovd.torch.stats()
    assert audit_schedule.totals()[0] > before + 1
    assert not reports(serving)
