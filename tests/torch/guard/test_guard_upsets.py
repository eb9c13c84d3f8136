"""A job is no worse off for a guard, whatever happens to the kernel, the daemon or the guard."""

import contextlib
import copy
import gc
import itertools
import os
import pickle
import time
import weakref

import cloudpickle
import pytest
import torch
from test_guard_serving import Swish, counts, fused, plain, proven
from torch.utils.checkpoint import checkpoint

import ovd.torch
from harness import both_backends
from ovd.torch._guard.guard import guard_library

NUMBERS = itertools.count()
OPTIONS = {"first_call": "reference", "allow_slower": True, "audit": "0%", "launch_timeout": "1s"}

pytestmark = pytest.mark.filterwarnings("ignore:ovd")


@pytest.fixture
def shared_options():
    return OPTIONS


@pytest.fixture
def name():
    return f"upset{next(NUMBERS)}"


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@contextlib.contextmanager
def setting(set_value, value, usual):
    set_value(value)
    try:
        yield
    finally:
        set_value(usual)


def test_a_proof_holds_only_in_its_modes_and_for_its_aliasing(serving, name):
    x = torch.randn(8, 32)
    add = ovd.torch.guard(lambda a, b: a + b, lambda a, b: b + a, name=name)
    assert ovd.torch.warm(lambda: add(x, x))
    ovd.torch.freeze()
    for mode in (
        setting(torch.set_float32_matmul_precision, "high", "highest"),
        setting(torch._C._set_cudnn_allow_tf32, False, True),
        setting(torch.set_default_dtype, torch.float64, torch.float32),
    ):
        with mode:
            add(x, x)
    add(x, x.view(8, 32))
    assert counts(name)["served_by"] == {name: 1, "reference": 4}


def test_a_size_does_not_hide_the_number_after_it(serving, name):
    def scale(x, size, fixed, varying):
        return x * fixed * varying

    guarded, x = ovd.torch.guard(scale, scale, name=name), torch.randn(8, 32)
    assert ovd.torch.warm(lambda: [guarded(x, x.shape, 2.0, 1 + n / 8) for n in range(4)])
    counts(name)
    guarded(x, x.shape, 3.0, 1.375)
    assert counts(name)["reasons"] == {"pending": 1}


def test_guards_of_one_name_keep_their_own_errors(serving, name):
    x = torch.ones(4, 4)
    noisy = ovd.torch.guard(lambda x: x + 1e-30 * torch.rand_like(x), lambda x: x + 0, name=name)
    with pytest.raises(ovd.torch.GuardError, match="random"):
        ovd.torch.warm(lambda: noisy(x))
    noisy = None
    gc.collect()
    counts(name)
    proven(name, x)


def assert_gradient(y, x, function):
    (gradient,) = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(gradient, torch.autograd.grad(function(x).sum(), x)[0])


def test_a_guard_that_is_made_for_each_call_recomputes_as_it_computed(serving, name):
    x = torch.randn(8, 32, requires_grad=True)
    y = checkpoint(lambda x: ovd.torch.guard(fused, plain, name=name)(x), x, use_reentrant=False)
    other = ovd.torch.guard(fused, plain, name=name)
    assert ovd.torch.warm(lambda: other(x))
    assert_gradient(y, x, plain)


def test_a_number_that_starts_to_vary_does_not_change_a_recomputation(serving, name):
    guarded = ovd.torch.guard(fused, plain, name=name)
    x = torch.randn(8, 32, requires_grad=True)
    assert ovd.torch.warm(lambda: guarded(x, 1.0))
    scales = (1.0, 1.5, 1.25, 1.125, 1.0, 0.5)

    def layers(x, swish=guarded):
        return sum(swish(x, scale) for scale in scales)

    counts(name)
    assert_gradient(checkpoint(layers, x, use_reentrant=False), x, lambda x: layers(x, plain))
    assert counts(name)["served_by"] == {name: 4, "reference": 8}


@both_backends
def test_layouts_of_one_size_are_each_recomputed_by_their_own_code(serving, name, device):
    x = torch.randn(8, 32, device=device, requires_grad=True)
    guarded = proven(name, x)

    def layer(x, swish=guarded):
        return swish(swish(x).T.contiguous().T)

    assert_gradient(checkpoint(layer, x, use_reentrant=False), x, lambda x: layer(x, plain))
    assert counts(name)["served_by"] == {name: 2, "reference": 2}


@both_backends
def test_a_checkpoint_within_a_reentrant_one_keeps_its_code(serving, name, device):
    x = torch.randn(8, 32, device=device, requires_grad=True)
    guarded = proven(name, x)

    def layer(x):
        y = checkpoint(lambda x: guarded(x).square(), x, use_reentrant=False)
        if y.requires_grad:
            serving.ovctl("deny", "add", name)
        return y

    checkpoint(layer, x, use_reentrant=True).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(plain(x).square().sum(), x)[0])


def failing(calls):
    """A kernel that raises in this process whenever `calls` next gives True."""
    job = os.getpid()

    def kernel(x):
        if os.getpid() == job and calls and calls.pop(0):
            raise RuntimeError("not now")
        return fused(x)

    return kernel


@pytest.mark.parametrize("fails", ["x..", ".x.", "xxxx", ".xx"])
def test_an_exception_in_a_checkpoint_gives_no_wrong_gradient(serving, name, fails):
    calls, x = [], torch.randn(8, 32, requires_grad=True)
    guarded = proven(name, x, failing(calls))
    calls += [each == "x" for each in fails]
    y = checkpoint(lambda x: guarded(x).square(), x, use_reentrant=False)
    with (
        pytest.raises(RuntimeError, match="not now") if fails == ".xx" else contextlib.nullcontext()
    ):
        assert_gradient(y, x, lambda x: plain(x).square())


def test_a_recomputation_leaves_no_tensor_for_the_collector(serving, name, no_collector):
    x, inputs = torch.randn(8, 32, requires_grad=True), []
    guarded = proven(name, x)

    def layer(x):
        hidden = x * 2
        inputs.append(weakref.ref(hidden))
        return guarded(hidden)

    checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert [each() for each in inputs] == [None, None]


def test_a_guard_that_is_dropped_frees_what_it_holds(use, name, no_collector):
    def scaling(weight):
        return ovd.torch.guard(lambda x: x * weight, lambda x: weight * x, name=name)

    weight = torch.ones(4)
    scaling(weight)(torch.ones(4, 4))
    weight = weakref.ref(weight)
    assert weight() is None


def test_an_inner_guard_s_wait_is_no_hang_of_the_outer(serving, name):
    job = os.getpid()

    def slow_reference(x):
        if os.getpid() != job and not hasattr(os, "has_slept"):
            os.has_slept = not time.sleep(1.5)
        return plain(x)

    inner = ovd.torch.guard(fused, slow_reference, name=f"{name}.inner")
    proven(name, torch.randn(8, 32), lambda x: inner(x))
    assert not serving.connect().faults()


def test_a_guard_is_pickled_like_its_kernel(use, run_script, tmp_path):
    model = torch.nn.Module()
    model.swish = ovd.torch.guard(torch.nn.functional.silu, torch.nn.functional.silu, name="a.silu")
    model.other = ovd.torch.guard(Swish.apply, plain)
    assert pickle.loads(pickle.dumps(model)).other is model.other
    assert cloudpickle.loads(cloudpickle.dumps(model)).swish(torch.zeros(1)) == 0
    del model.other
    torch.save(model, tmp_path / "model.pt")
    done = run_script("""
        import torch, ovd.torch
        torch.load("model.pt", weights_only=False).swish(torch.ones(2))
        print(ovd.torch.stats()["a.silu"]["reference"])
    """)
    assert done.stdout == "1\n", done.stderr


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.ones(4)
        self.guarded = ovd.torch.guard(self.scale, self.scale)

    def scale(self, x):
        return x * self.weight


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: cloudpickle.loads(cloudpickle.dumps(x))]
)
def test_a_copy_of_a_module_s_guard_uses_the_copy_s_weights(serving, duplicate):
    original, x = Scale(), torch.ones(4, 4)
    other = duplicate(original)
    other.weight *= 2
    assert torch.equal(other.guarded(x), 2 * original.guarded(x))
    assert ovd.torch.warm()


@pytest.mark.parametrize("when", ["never", "unseen", "seen"])
def test_a_daemon_s_death_lifts_no_ban_of_a_library_s_kernel(use, start_daemon, name, when):
    daemon, x = use(start_daemon(**OPTIONS)), torch.randn(8, 32)
    guarded = guard_library(fused, plain, name=name)
    assert ovd.torch.warm(lambda: guarded(x))
    if when != "never":
        daemon.ovctl("deny", "add", name)
    if when == "seen":
        guarded(x)
    daemon.stop()
    counts(name)
    guarded(x), guarded(x[:7]), guarded(x[:2])
    assert counts(name)["reference"] == (0 if when == "never" else 3)


def test_a_fast_loop_s_late_error_is_found_with_no_daemon_to_tell(use, start_daemon, name):
    daemon, x = use(start_daemon(**OPTIONS | {"audit": "auto"})), torch.randn(8, 32)
    guarded = proven(name, x, lambda x: fused(x) + (x[0, 0] == 7.25))
    daemon.kill()
    for _ in range(300):
        guarded(x)
    x[0, 0] = 7.25
    results = [guarded(x)[1:] for _ in range(1000)]
    assert torch.equal(results[-1], plain(x)[1:])
    assert "wrong_result" in counts(name)["reasons"]


def test_a_library_s_kernel_runs_without_cloudpickle(run_script):
    done = run_script("""
        import sys
        sys.modules["cloudpickle"] = None
        import torch, ovd.torch
        from ovd.torch._guard.guard import guard_library
        guarded = guard_library(torch.neg, torch.abs, name="negate")
        print([int(guarded(torch.ones(1))) for _ in range(2)])
    """)
    assert (done.stdout, done.stderr.count("runs unguarded")) == ("[-1, -1]\n", 1), done.stderr
