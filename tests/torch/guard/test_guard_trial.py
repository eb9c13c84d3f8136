"""What a guard's trial lets pass and what it denies. The trials run in this process."""

import contextlib
import itertools
import random
import time

import numpy
import pytest
import torch
import trial_kernels as k

from harness import both_backends
from ovd.torch._guard.calls import call_class
from ovd.torch._guard.checks import accuracy, trial
from ovd.torch._guard.data import inputs
from ovd.torch._guard.records import GuardError, Options, Pair, Settings

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
PASSES = ("", "slower")


class Monitor:
    """Has no deadlines, and records the kinds of its stages."""

    def __init__(self, memory_limit=1 << 31):
        self.memory_limit, self.kinds, self.last_words = memory_limit, [], None

    @contextlib.contextmanager
    def stage(self, kind, text):
        self.kinds.append(kind)
        yield

    def on_death(self, verdict):
        self.last_words = verdict

    def reserve(self, size):
        return size <= self.memory_limit


def hold(kernel, reference, *args, monitor=None, varying=frozenset(), **options):
    options = Options(**{"parameters": ("x", "w", "z"), **options})
    call = call_class.describe(args, {}, options, varying)
    values = inputs.snapshot(call, args, {})
    pair = Pair("kernel", kernel, reference, options)
    return trial.run(pair, call, values, Settings(), monitor or Monitor())


def assert_passes(verdict):
    assert verdict.reason in PASSES, verdict.detail
    return verdict


def assert_fails(verdict, reason, text):
    assert (verdict.reason, text in verdict.detail) == (reason, True), verdict.detail


def randn(*sizes, dtype=torch.float32, grad=False, scale=1.0, device="cpu"):
    return (torch.randn(sizes, device=device) * scale).to(dtype).requires_grad_(grad)


def norm_inputs(dtype, rows=24, columns=256):
    return randn(rows, columns, dtype=dtype, grad=True), randn(columns, dtype=dtype, grad=True)


def loss_inputs(dtype, rows=16):
    x, w = (
        randn(rows, 16, dtype=dtype, grad=True),
        randn(200, 16, dtype=dtype, grad=True, scale=0.3),
    )
    return x, w, torch.randint(200, (rows,))


def double(x):
    return x * 2


def with_backward(backward):
    """A kernel for `double`."""

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.data
            return x * 2

        @staticmethod
        def backward(ctx, dy):
            return backward(ctx.x, dy)

    return Double.apply


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@DTYPES
@pytest.mark.parametrize("sizes", [(1, 7), (3, 4099)], ids=str)
def test_kernels_that_only_round_differently_pass(dtype, sizes):
    x, w = norm_inputs(dtype, *sizes)
    assert_passes(hold(k.norm_with(None), k.rms_norm, x, w))
    assert_passes(hold(k.fast_softmax, k.softmax, x))
    assert_passes(hold(k.stepwise_swiglu, k.swiglu, x, torch.randn_like(x)))


@DTYPES
@pytest.mark.parametrize(
    ("flaw", "text"),
    [
        ("one element", "element [8, 0] of result"),
        ("last column unwritten", "element [0, 255] of result is nan"),
        ("last row at odd counts", "[17, 256]"),
        ("scale", "result"),
        ("eps", "small rows"),
        ("gradient term", "the gradient of x"),
        ("gradient scale", "the gradient of x"),
        ("gradient's last row", "the gradient of w"),
    ],
)
def test_small_errors_are_found(dtype, flaw, text):
    assert_fails(hold(k.norm_with(flaw), k.rms_norm, *norm_inputs(dtype)), "wrong_result", text)


@DTYPES
def test_a_loss_may_add_up_its_gradient_in_chunks(dtype):
    arguments = loss_inputs(dtype)
    assert_passes(hold(k.chunked_loss_with(None), k.linear_loss, *arguments))
    for flaw, text in (("scale", "result is"), ("no softmax", "the gradient of")):
        assert_fails(
            hold(k.chunked_loss_with(flaw), k.linear_loss, *arguments), "wrong_result", text
        )


def test_a_backward_pass_may_start_from_a_rounded_result():
    x = randn(40, 2, dtype=torch.bfloat16, grad=True, scale=3)
    assert_passes(hold(k.softmax, k.fast_softmax, x))


def test_an_overflow_on_large_rows_is_found():
    assert_fails(hold(k.unshifted_softmax, k.softmax, randn(8, 512)), "wrong_result", "large rows")


def test_a_sum_that_cancels_may_be_added_in_any_order():
    def centred(x):
        return (x - x.mean(-1, keepdim=True)).sum(-1)

    def sequential(x):
        return k.running_sum(x - x.mean(-1, keepdim=True), -1)

    assert_passes(hold(sequential, centred, randn(4, 4096)))


def test_ties_may_fall_either_way_and_other_indices_may_not():
    x = randn(64, 512, dtype=torch.bfloat16)
    x[3] = 0
    assert_passes(hold(k.last_argmax, lambda x: x.argmax(-1), x))
    wrong = hold(lambda x: x[:, :-64].argmax(-1), lambda x: x.argmax(-1), x)
    assert_fails(wrong, "wrong_result", "of result is")


def test_nans_and_infinities_must_be_only_where_the_reference_has_them():
    x = randn(8, 64)
    assert_passes(hold(lambda x: x.log2() * 0.6931471805599453, torch.log, x))
    masked = hold(lambda x: x.clamp(min=0), lambda x: x.masked_fill(x < 0, -torch.inf), x)
    assert_fails(masked, "wrong_result", "should be -inf")


def test_tf32_is_named_as_the_cause_and_may_be_allowed():
    a, b = randn(16, 128), randn(128, 48)
    assert_fails(hold(k.tf32_matmul, torch.matmul, a, b), "wrong_result", "TF32")
    assert_passes(hold(k.tf32_matmul, torch.matmul, a, b, tolerance=1e-2))


def test_a_kernel_may_round_to_a_type_that_the_reference_uses_inside():
    a, b = randn(16, 128), randn(128, 48)
    with torch.autocast("cpu"):
        verdict = hold(lambda a, b: (a @ (b * 3)).float(), lambda a, b: (a @ b).float() * 3, a, b)
    assert_passes(verdict)


def test_a_failure_on_live_values_quotes_none():
    x = randn(8, 64)
    x[2, 5] = 77.125
    verdict = hold(lambda x: torch.where(x == 77.125, 0, x * 2), double, x)
    assert_fails(verdict, "wrong_result", "live values: element [2, 5] of result is wrong")
    assert "154" not in verdict.detail + verdict.evidence


def test_results_may_nest():
    def nested(x, count=0):
        return {"y": (x * 2, None), "rows": len(x) + count, "mean": x.mean().item(), "kind": "a"}

    x = randn(8, 16)
    assert_passes(hold(nested, nested, x))
    assert_fails(hold(lambda x: nested(x, 1), nested, x), "wrong_result", "result['rows'] is 9")


@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (lambda x: double(x).half(), "float16[8, 16] on cpu, and should be float32[8, 16]"),
        (lambda x: double(x)[None], "float32[1, 8, 16]"),
        (lambda x: double(x).detach(), "does not require grad"),
        (with_backward(lambda x, dy: None), "the gradient of x is 0"),
        (with_backward(lambda x, dy: dy * (2 if dy.is_contiguous() else 0)), "the gradient of x"),
    ],
)
def test_types_and_gradients_must_agree(kernel, text):
    assert_fails(hold(kernel, double, randn(8, 16, grad=True)), "wrong_result", text)


def test_an_output_that_the_reference_detaches_must_pass_no_gradient():
    def reference(x):
        return x * 2, x.detach() * 3

    x = randn(8, 16, grad=True)
    assert_passes(hold(lambda x: (x * 2, x.detach() * 3 + x * 0), reference, x))
    assert_fails(hold(lambda x: (x * 2, x * 3), reference, x), "wrong_result", "gradient of x")


def test_gradients_reach_parameters_and_closed_over_tensors():
    x, w = randn(8, 16), torch.nn.Parameter(randn(16))
    assert_passes(hold(lambda x: w * x, lambda x: x * w, x))
    halved = hold(lambda x: x * (w + w.detach()) / 2, lambda x: x * w, x)
    assert_fails(halved, "wrong_result", "closed-over [16] tensor")
    halved = hold(lambda x, w: x * (w + w.detach()) / 2, torch.mul, x, w)
    assert_fails(halved, "wrong_result", "the gradient of w")


@pytest.mark.parametrize(
    ("kernel", "overwrites", "text"),
    [
        (lambda x: (x * 2, x.data.neg_())[0], "x", "the kernel changed the input x"),
        (with_backward(lambda x, dy: x.copy_(dy * 2)), 0, "the backward pass changed the input x"),
        (with_backward(lambda x, dy: dy.contiguous().mul_(2)), "grad_output", "incoming gradient"),
    ],
)
def test_inputs_may_change_only_if_that_is_declared(kernel, overwrites, text):
    x = randn(8, 16, grad=True, dtype=torch.float64)
    assert_fails(hold(kernel, double, x), "stray_write", text)
    assert_passes(hold(kernel, double, x, overwrites=(overwrites,)))


def test_an_input_that_the_reference_changes_is_a_result():
    def add(x, w):
        w.add_(x)

    x, w = randn(8, 16, grad=True), randn(8, 16, grad=True)
    assert assert_passes(hold(add, add, x, w)).notes["writes"] == [1]
    assert_fails(hold(lambda x, w: None, add, x, w), "wrong_result", "w after the call")
    assert_fails(hold(lambda x, w: add(x.detach(), w), add, x, w), "wrong_result", "gradient of x")


def test_memory_that_the_kernel_assumes_is_zero_is_found():
    def kernel(x):
        return torch.empty_like(x).nan_to_num_(0.0).add_(x * 2)

    assert_fails(hold(kernel, double, randn(8, 16)), "wrong_result", "new memory held other bytes")


def test_bits_may_vary_except_in_deterministic_mode():
    turns = itertools.count()

    def kernel(x):
        return x.roll(next(turns), -1).sum(-1)

    arguments = (kernel, lambda x: x.sum(-1), randn(8, 1000))
    assert assert_passes(hold(*arguments)).notes["varies"]
    torch._C._set_deterministic_algorithms(True)
    try:
        assert_fails(hold(*arguments), "nondeterministic", "in deterministic mode")
    finally:
        torch._C._set_deterministic_algorithms(False)


@pytest.mark.parametrize("bad_call", [1, 2, 7])
def test_a_kernel_that_is_wrong_only_sometimes_is_nondeterministic(bad_call):
    calls = itertools.count()
    verdict = hold(lambda x: x * (3 if next(calls) == bad_call else 2), double, randn(8, 16))
    assert_fails(verdict, "nondeterministic", "element [0, 0]")


@pytest.mark.parametrize(("bad_call", "reason"), [(0, "compile_error"), (1, "launch_fault")])
def test_an_exception_is_a_denial(bad_call, reason):
    calls = itertools.count()
    verdict = hold(lambda x: x * 2 + 0 // (next(calls) - bad_call), double, randn(8, 16))
    assert_fails(verdict, reason, "ZeroDivisionError")
    assert "test_guard_trial.py" in verdict.evidence
    assert verdict.script


def into_one_buffer():
    buffers = {}
    return lambda x: torch.mul(x, 2, out=buffers.setdefault(x.shape, torch.empty(x.shape)))


def test_a_result_must_outlast_the_next_call_if_the_references_does():
    assert_fails(hold(into_one_buffer(), double, randn(8, 16)), "wrong_result", "another call")
    assert_passes(hold(into_one_buffer(), into_one_buffer(), randn(8, 16)))


def test_a_wrong_kernel_cannot_hide_in_the_references_buffer():
    reference = into_one_buffer()
    verdict = hold(lambda x: reference(x).add_(1), reference, randn(8, 16))
    assert_fails(verdict, "wrong_result", "element [0, 0]")


def test_a_backward_pass_must_not_use_what_a_later_call_saved():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            Square.x = x.detach()
            return x * x

        @staticmethod
        def backward(ctx, dy):
            return 2 * Square.x * dy

    verdict = hold(Square.apply, torch.square, randn(8, 16, grad=True))
    assert_fails(verdict, "wrong_result", "of the gradient of x")


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
def test_each_width_of_vector_is_tried(width):
    def kernel(x):
        return x * (3 if len(x) % (2 * width) == width else 2)

    assert_fails(hold(kernel, double, randn(128, 16)), "wrong_result", "element [0, 0]")


def test_labels_to_ignore_are_tried_though_the_call_has_none():
    def loss(x, labels, ignore_index):
        return torch.nn.functional.cross_entropy(x, labels, ignore_index=ignore_index)

    def kernel(x, labels, ignore_index):
        return loss(x, labels, ignore_index) * (labels != ignore_index).float().mean()

    args, names = (randn(8, 16), torch.arange(8), -100), ("x", "labels", "ignore_index")
    assert_fails(hold(kernel, loss, *args, parameters=names), "wrong_result", "padded values")
    assert_passes(hold(loss, loss, *args, parameters=names))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64], ids=str)
def test_a_mask_is_tried_though_the_calls_hides_nothing(dtype):
    args, names = (randn(8, 16), torch.ones(8, 16, dtype=dtype)), ("x", "mask")
    verdict = hold(lambda x, mask: x.clone(), torch.mul, *args, parameters=names)
    assert_fails(verdict, "wrong_result", "padded values")


@pytest.mark.parametrize("length", [8, torch.tensor(8)], ids=["int", "tensor"])
def test_a_mask_keeps_agreeing_with_a_length(length):
    def kernel(x, mask, length):
        return x.sum(0) / length

    def reference(x, mask, length):
        return x[mask].mean(0)

    assert_passes(hold(kernel, reference, randn(8, 16), torch.ones(8, dtype=torch.bool), length))


@pytest.mark.parametrize("make", [torch.ones, torch.rand])
def test_negative_values_are_tried_where_the_kernel_takes_them(make):
    def insists(x):
        assert (x >= 0).all()
        return x.abs() * 2

    x = make(8, 16)
    assert_fails(hold(lambda x: x.abs() * 2, double, x), "wrong_result", "signed values")
    assert_passes(hold(lambda x: x.log().exp() * 2, double, x))
    assert assert_passes(hold(insists, double, x)).least_tokens == 5


def test_a_reference_that_fails_is_no_evidence():
    def refuse(x):
        raise ValueError("no such input")

    assert_fails(hold(refuse, refuse, randn(8, 16)), "pending", "ValueError: no such input")
    verdict = assert_passes(hold(*[lambda x: x.view(-1, 4, 16) * 2] * 2, randn(24, 16)))
    assert verdict.most_tokens == 32


@pytest.mark.parametrize(
    ("kernel", "reference", "text"),
    [
        (lambda x: x * 2 + torch.rand(()) * 0, double, "kernel draws random numbers from PyTorch"),
        (lambda x: (torch.manual_seed(1), torch.randn_like(x))[1], double, "kernel draws random"),
        (double, lambda x: x * 2 + random.random(), "reference draws random numbers from Python"),
        (lambda x: x + numpy.random.rand(), double, "from NumPy's generator"),
        (double, lambda x: x * random.SystemRandom().gauss(0, 1e3) ** 9, "on each call"),
        (lambda x: (x * 2, None), double, "the results differ in structure"),
        (lambda x: object(), lambda x: object(), "cannot be checked"),
        (double, lambda x, w: x, "the reference does not take the call's arguments"),
        (lambda: None, double, "the kernel does not take the call's arguments"),
    ],
)
def test_a_wrong_use_is_an_error(kernel, reference, text):
    with pytest.raises(GuardError, match=text):
        hold(kernel, reference, randn(8, 16))


def test_the_kernel_runs_first_even_if_the_reference_will_not_fit():
    x, ran = randn(256, 1024), []
    monitor = Monitor(memory_limit=2 * x.nbytes)
    verdict = hold(lambda x: ran.append("kernel"), lambda x: ran.append("ref"), x, monitor=monitor)
    assert_fails(verdict, "pending", "may use 2 MiB")
    assert (ran, monitor.kinds.count("compile")) == (["kernel"], 1)


def test_a_proof_leaves_out_the_counts_that_do_not_fit():
    x = randn(40, 1024)
    whole = assert_passes(hold(double, double, x))
    assert (whole.least_tokens, whole.most_tokens) == (33, 64)
    assert whole.notes["reference_bytes"] == 64 * 1024 * 4
    part = assert_passes(hold(double, double, x, monitor=Monitor(memory_limit=4 * x.nbytes)))
    assert (part.least_tokens, part.most_tokens) == (33, 40)


def test_a_failure_on_doubtful_inputs_only_narrows_the_proof():
    monitor, last_words = Monitor(), []

    def kernel(x, w):
        last_words.append(monitor.last_words)
        return x * w + (w != 3.0)

    verdict = hold(kernel, torch.mul, randn(24, 16), 3.0, monitor=monitor, varying=frozenset([1]))
    assert assert_passes(verdict).notes["scalars_fixed"]
    assert last_words[0] is None
    assert (last_words[-1].least_tokens, last_words[-1].most_tokens) == (24, 24)


def test_a_kernel_that_refuses_other_counts_is_proven_for_its_own():
    verdict = assert_passes(hold(lambda x: (x.view(3, -1) * 2).view_as(x), double, randn(24, 16)))
    assert (verdict.least_tokens, verdict.most_tokens) == (24, 24)


def test_a_slow_kernel_is_slower_and_keeps_its_proof():
    verdict = hold(lambda x: (time.sleep(0.005), x * 2)[1], double, randn(6, 16))
    assert_fails(verdict, "slower", "and the reference")
    assert (verdict.least_tokens, verdict.most_tokens) == (5, 8)


def test_a_kernel_that_saves_much_memory_may_take_longer():
    def reference(x):
        time.sleep(0.004)
        torch.empty(1 << 29)
        return x * 2

    assert hold(lambda x: (time.sleep(0.008), x * 2)[1], reference, randn(1, 16)).reason == ""


@both_backends
@DTYPES
def test_a_trial_tells_an_audit_what_to_allow(dtype, device):
    x, w = (tensor.detach().to(device).requires_grad_() for tensor in norm_inputs(dtype))
    allowed = assert_passes(hold(k.aten_norm, k.rms_norm, x, w)).notes["allowed"]
    x = randn(500, 256, dtype=dtype, device=device)
    y, expected = k.aten_norm(x, w).detach(), k.rms_norm(x, w)
    assert accuracy.excess(y, expected, allowed) < 0.5
    y[7, 7] += 5
    assert accuracy.excess(y, expected, allowed) > 1


def test_a_mismatch_is_placed_in_a_large_strided_tensor():
    expected = randn(3, 1 << 19, 2).transpose(1, 2)[:, :, 1:]
    result = expected.clone()
    result[2, 1, 12345] += 1
    found = accuracy.find_mismatch(result, expected, accuracy.Allowance(accuracy.F32_UNIT))
    assert found.index == (2, 1, 12345)
