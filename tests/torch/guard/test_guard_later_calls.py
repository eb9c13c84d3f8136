"""
Faults that a class's first call does not show: shared memory, other values, kept state, and hidden
NaNs. The script of each denial must show the fault too.
"""

import ctypes
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from test_guard_repro import run, runner  # noqa: F401
from test_guard_trial import assert_fails, assert_passes, double, hold, randn, seed  # noqa: F401

import ovd.torch
from harness import both_backends


@pytest.fixture
def denies(run):  # noqa: F811
    def check(kernel, reference, *args, text, shown="FAILED", **options):
        verdict = hold(kernel, reference, *args, **options)
        assert_fails(verdict, "wrong_result", text)
        status, output = run(verdict.script)
        assert (status, shown in output) == (1, True), output

    return check


def function(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            return forward(ctx, *args)

        @staticmethod
        def backward(ctx, dy):
            return backward(ctx, dy)

    return Function.apply


# ---- Shared memory ----


def twice(x):
    y = x * 2
    return y, y.view_as(y)


def two_copies(x):
    return x * 2, x * 2


@pytest.mark.parametrize(
    ("kernel", "reference", "text"),
    [
        (lambda x: x[:, :8], lambda x: x[:, :8] * 1, "result shares memory with the input x"),
        (twice, two_copies, "result[0] shares memory with result[1]"),
        (two_copies, twice, "does not share memory with result[1]"),
        (lambda x: x.mul_(2).clone(), lambda x: x.mul_(2), "does not share memory with the input"),
        (lambda x: x.T.clone(), lambda x: x.T, "does not share memory with the input x"),
        (lambda x: x.sum(0).expand(4, -1), lambda x: x.sum(0).repeat(4, 1), "its own other"),
    ],
)
def test_results_share_what_the_references_do(denies, kernel, reference, text):
    denies(kernel, reference, randn(8, 16), text=text, shown="shares memory")


@both_backends
def test_results_may_lie_between_each_other_or_in_an_input_that_is_given_up(device):
    def halves(x):
        return torch.cat([x * 2, x * 3], -1).chunk(2, -1)

    def rotate(x, w):
        return x.data.mul_(2), w.data.mul_(3)

    x = randn(8, 16, device=device)
    assert_passes(hold(halves, lambda x: (x * 2, x * 3), x))
    arguments = rotate, lambda x, w: (x * 2, w * 3), *x.chunk(2, -1)
    assert_passes(hold(*arguments, overwrites=("x", "w")))
    shifted = hold(lambda x: (y := x * 2, y[1:, 3:]), lambda x: (x * 2, x[1:, 3:] * 2), x)
    assert_fails(shifted, "wrong_result", "shares memory")


def in_turns(count):
    buffers, turns = {}, itertools.count()
    return lambda x: buffers.setdefault((next(turns) % count, x.shape), x * 0).copy_(x * 2)


def with_held_zero():
    zero = torch.zeros(())
    return lambda x: (x * 2, zero)


def with_gradient_workspace():
    buffers = {}
    return function(
        lambda ctx, x: x * 2, lambda ctx, dy: buffers.setdefault(dy.shape, dy * 0).copy_(dy * 2)
    )


@pytest.mark.parametrize(
    ("make_kernel", "reference"),
    [
        (lambda: in_turns(6), double),
        (with_held_zero, lambda x: (x * 2, x.new_zeros(()))),
        (with_gradient_workspace, double),
    ],
)
def test_memory_is_given_to_the_job_only_once(denies, make_kernel, reference):
    x = randn(8, 16, grad=make_kernel is with_gradient_workspace)
    denies(make_kernel(), reference, x, text="what an earlier call gave", shown="an earlier call")
    assert_passes(hold(make_kernel(), make_kernel(), x))


def test_a_kernel_may_remember_its_last_result():
    last = {}
    assert_passes(hold(lambda x: last.update(y=x * 2) or last["y"], double, randn(8, 16)))


def test_a_backward_pass_must_leave_the_result_to_the_job(denies):
    def stash(ctx, x):
        ctx.y = (y := x.exp()).detach()
        return y

    def save(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    x, reference = randn(8, 16, grad=True), lambda x: x.exp() * 1
    denies(function(stash, lambda ctx, dy: dy * ctx.y), reference, x, text="changed in place")
    over_result = function(save, lambda ctx, dy: ctx.saved_tensors[0].data.mul_(dy))
    denies(over_result, reference, x, text="the gradient of x shares memory with result")
    assert_passes(hold(function(save, lambda ctx, dy: dy * ctx.saved_tensors[0]), reference, x))


# ---- Other values ----


def scatter_sum(x, w):
    return x.new_zeros(1000, x.shape[1]).index_add(0, w, x)


def scatter(x, w):
    return x.new_zeros(1000, x.shape[1]).index_copy(0, w, x)


def scatter_backwards(x, w):
    return scatter(x.flip(0), w.flip(0))


@pytest.mark.parametrize("rows", [torch.arange(12), torch.arange(12) * 370 % 997])
def test_repeated_indices_are_tried(denies, rows):
    denies(scatter, scatter_sum, randn(12, 16), rows, text="repeated values (in w)")


@both_backends
def test_repeats_are_not_tried_where_they_may_be_invalid(device):
    def segments(x, w):
        owners = torch.repeat_interleave(w.diff())
        return x.new_zeros(len(w) - 1, 16).index_add(0, owners, x)

    def equal_segments(x, w):
        return x.unflatten(0, (len(w) - 1, -1)).sum(1)

    def sorted_sum(x, w):
        return scatter_sum(x, w.cummax(0).values)

    def make_distinct(x, w):
        torch.arange(len(w), out=w)

    x, order = randn(12, 16, device=device), torch.randperm(12, device=device)
    check = functools.partial(hold, tokens={})
    assert_passes(check(scatter_backwards, scatter, x, order))
    assert_passes(check(equal_segments, segments, x, torch.arange(0, 13, 3, device=device)))
    assert_passes(check(sorted_sum, scatter_sum, x, order.sort().values))
    assert_passes(check(scatter, scatter_sum, x, order, make_valid=make_distinct))
    by_inverse = lambda x, w, z: scatter(x, z)[:12], lambda x, w, z: x[w]
    assert_passes(check(*by_inverse, x, order, order.argsort()))


def unmasked_loss(x, w):
    return -x.log_softmax(-1)[torch.arange(len(x), device=x.device), w].mean()


@pytest.mark.parametrize(
    ("reference", "marker"),
    [
        (F.cross_entropy, -100),
        (lambda x, w: F.cross_entropy(x, w.view(-1).int().long(), ignore_index=7), 7),
        (lambda x, w: unmasked_loss(x[w != -5], w[w != -5]), -5),
        (lambda x, w: unmasked_loss(x[w >= 0], w[w >= 0]), -1),
    ],
)
def test_the_label_that_the_reference_ignores_is_tried(denies, reference, marker):
    x, labels = randn(12, 200), torch.arange(12) + 50
    denies(unmasked_loss, reference, x, labels, text=f"({marker} in w)")


@both_backends
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_label_is_tried_that_the_reference_does_not_name(device, mode):
    def clamping(x, w):
        return unmasked_loss(x, w.clamp(min=0))

    x, labels = randn(12, 200, device=device), torch.arange(12, device=device)
    with mode():
        assert_passes(hold(clamping, unmasked_loss, x, labels))
        assert_fails(hold(clamping, F.cross_entropy, x, labels), "wrong_result", "-100 in w")


def test_a_crash_on_an_ignored_label_has_a_script(serving, run):  # noqa: F811
    def loss(x, labels):
        if labels.min() < 0:
            ctypes.string_at(0)
        return F.cross_entropy(x, labels)

    x, labels = randn(12, 200), torch.arange(12)
    ovd.torch.guard(loss, lambda x, labels: F.cross_entropy(x, labels), name="crashes")(x, labels)
    (denial,) = (each for each in serving.connect().denials() if "-100 in labels" in each.detail)
    assert "Segmentation fault" in run(serving.ovctl("deny", "repro", denial.id).stdout)[1]


@pytest.mark.parametrize(
    ("kernel", "reference", "out"),
    [
        (lambda x, out: out.copy_(x.sum(0)), lambda x, out: out.add_(x.sum(0)), torch.zeros(16)),
        (lambda x, out: out.add_(x.sum(0)), lambda x, out: out.copy_(x.sum(0)), torch.zeros(16)),
        (lambda x, out: x.sum(), lambda x, out: out + x.sum(), torch.zeros(())),
        (lambda x, n: n.fill_(16), lambda x, n: n.add_(16), torch.zeros(4, dtype=torch.int32)),
    ],
)
def test_an_accumulator_is_tried_with_other_contents(denies, kernel, reference, out):
    names = reference.__code__.co_varnames
    denies(kernel, reference, randn(8, 16), out, text="nonzero values", parameters=names)


def test_a_workspace_stays_zero():
    arguments = lambda x, workspace: x * 2 + workspace, lambda x, workspace: x * 2
    assert_passes(hold(*arguments, randn(8, 16), torch.zeros(16), parameters=("x", "workspace")))


# ---- Kept state ----


def caching(key):
    cache = {}

    def kernel(x, w):
        return x @ cache.setdefault(key(w), (w, w.T.contiguous()))[1]

    return kernel


def test_what_is_cached_for_a_tensor_must_follow_its_contents(denies):
    x, w = randn(8, 16), randn(24, 16)
    denies(caching(id), F.linear, x, w, text="on the same tensors with other values")
    assert_passes(hold(caching(lambda w: (id(w), w._version)), F.linear, x, w))


def test_a_table_that_is_an_argument_must_not_be_cached_by_its_size(denies):
    tables = {}
    x, table = randn(8, 16), randn(8, 8).cos().repeat(1, 2)
    denies(
        lambda x, w: x * tables.setdefault(w.shape, w * 1), torch.mul, x, table, text="reordered"
    )


def waves(x, base):
    return x * (torch.arange(len(x), device=x.device)[:, None] / base).cos()


def with_table(flaw):
    tables = {}

    def kernel(x, base):
        key = base if flaw is None else ()
        if key not in tables or (len(tables[key]) < len(x) and flaw != "sticks"):
            rows = 64 if flaw == "sticks" else 1 << (len(x) - 1).bit_length()
            tables[key] = waves(x.new_ones(rows, 1), base)
        return x * tables[key][: len(x)]

    return kernel


@both_backends
@pytest.mark.parametrize("flaw", [None, "sticks", "is replaced"])
def test_a_table_must_serve_each_class_of_the_job(serving, device, run, flaw):  # noqa: F811
    name = f"table.{str(flaw)[:2]}"
    guarded = ovd.torch.guard(with_table(flaw), waves, name=name)
    for rows, base in ((8, 3.0), (32, 50.0)) * 2:
        x = randn(rows, 16, device=device)
        torch.testing.assert_close(guarded(x, base), waves(x, base))
    assert ovd.torch.stats()[name]["leased"] == (2 if flaw else 4)
    if flaw and device == "cpu":
        (denial,) = (each for each in serving.connect().denials() if each.override == name)
        assert "FAILED: result" in run(serving.ovctl("deny", "repro", denial.id).stdout)[1]


def test_a_crash_in_another_class_costs_no_proof(serving, tmp_path):
    flag = tmp_path / "crash"

    def kernel(x, scale):
        if scale == 2 and flag.exists():
            ctypes.string_at(0)
        return x * scale

    guarded, x = ovd.torch.guard(kernel, lambda x, scale: x * scale, name="spared"), randn(8, 16)
    guarded(x, 2)
    flag.touch()
    guarded(x, 3)
    assert ovd.torch.stats()["spared"]["leased"] == 2


# ---- Infinities and NaNs ----


def without_nans(x):
    return torch.where(x.isnan(), 0, x)


@pytest.mark.parametrize(
    ("kernel", "reference", "text"),
    [
        (lambda x: (x * 2).nan_to_num(), double, "inf in x"),
        (lambda x: without_nans(x) * 2, double, "nan in x"),
        (lambda x: x.softmax(-1).nan_to_num(), lambda x: x.softmax(-1), "inf in x"),
        (lambda x: x.clamp(0, 6e4), torch.relu, "inf in x"),
        (
            function(lambda ctx, x: x * 2, lambda ctx, dy: (dy * 2).nan_to_num()),
            double,
            "inf in the incoming gradients",
        ),
    ],
)
def test_divergence_must_not_be_hidden(denies, kernel, reference, text):
    denies(kernel, reference, randn(8, 16, grad=True), text=text, shown="is finite")


@both_backends
def test_a_choice_among_values_may_drop_a_nan(device):
    def relu(x):
        return torch.where(x > 0, x, 0)

    def refuses(x):
        assert x.isfinite().all()
        return x * 2

    x = randn(8, 16, grad=True, device=device)
    assert_passes(hold(relu, torch.relu, x))
    assert_passes(hold(lambda x: relu(x - x.mean()), lambda x: (x - x.mean()).relu(), x))
    assert_passes(hold(lambda x: x.fmax(x.new_tensor(-20)).tanh(), torch.tanh, x))
    assert_passes(hold(refuses, double, x))
