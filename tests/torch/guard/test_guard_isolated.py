"""Guards under `run: isolated`, whose every call runs in a worker."""

import ctypes
import os
import signal
import time

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ovd.torch
from harness import MAGIC, both_backends
from harness.guard_processes import denials_of, living
from ovd.torch._guard.workers import packing


@pytest.fixture
def shared_options():
    return {"first_call": "wait", "allow_slower": True, "launch_timeout": "1s", "run": "isolated"}


def square(name, forward=lambda: None, backward=lambda: None):
    """Its kernel calls `forward` or `backward` when it meets MAGIC, and never runs in the job."""
    job, magic = os.getpid(), MAGIC

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert os.getpid() != job
            if (x == magic).any():
                forward()
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, dy):
            (x,) = ctx.saved_tensors
            if (x == magic).any():
                backward()
            return 2 * x * dy

    return ovd.torch.guard(Square.apply, lambda x: x**2, name=name)


def check_square(function, device="cpu", first=1.0):
    x = torch.randn(4, 8, device=device)
    x[0, 0] = first
    y = function(x.requires_grad_())
    dy = torch.randn_like(y)
    assert_close(y, x * x)
    assert_close(torch.autograd.grad(y, x, dy)[0], 2 * x * dy)


def isolated_calls(name):
    return ovd.torch.stats()[name]["isolated"]


def test_packing_keeps_layouts_and_shared_memory():
    base = torch.arange(200.0)
    tensors = [
        base[3:99].view(8, 12).T[::2],
        None,
        base[50:60].view(torch.int16),
        torch.tensor(True).expand(3, 2),
        torch.empty(0, 5),
        torch.tensor([1j]).conj(),
    ]
    copies = packing.unpack(packing.pack(tensors))
    assert_close(copies, tensors, check_stride=True)
    assert copies[0].data_ptr() % 64 == tensors[0].data_ptr() % 64
    assert copies[2].data_ptr() - copies[0].data_ptr() == 47 * 4
    assert packing.unpack(packing.pack([None])) == [None]


@both_backends
def test_both_passes_run_in_the_worker(serving, device):
    guarded = square("square")
    check_square(guarded, device)
    check_square(lambda x: checkpoint(guarded, x, use_reentrant=False), device)
    assert isolated_calls("square") >= 2
    assert not ovd.torch.stats()["square"]["reference"]


def test_a_gradient_can_be_differentiated_again(serving):
    x = torch.randn(4, 8, requires_grad=True)
    (dx,) = torch.autograd.grad(square("twice")(x).sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(dx.sum(), x)[0], torch.full_like(x, 2))
    assert isolated_calls("twice") == 1


@both_backends
def test_nested_results_and_writes_in_place_come_back(serving, device):
    def step(x, cache, *, scale):
        cache.copy_(x.detach() * scale)
        return {"x": x.mul_(scale), "rest": (x.sum(-1), x.argmax(-1), 7)}

    def run(function):
        torch.manual_seed(0)
        leaf = torch.randn(4, 8, device=device, requires_grad=True)
        x, cache = leaf * 1, torch.zeros(8, 4, device=device).T
        result = function(x, cache, scale=3.0)
        assert result["x"] is x
        (x.square().sum() + result["rest"][0].sum()).backward()
        return result, cache, leaf.grad

    assert_close(run(ovd.torch.guard(step, step, name="in_place")), run(step))
    assert isolated_calls("in_place") == 1


def test_a_kernel_sees_the_present_value_of_what_it_holds(serving):
    weight = torch.ones(8)
    guarded = ovd.torch.guard(lambda x: x * weight, lambda x: weight * x, name="closure")
    x = torch.randn(4, 8)
    guarded(x)
    weight += 1
    assert_close(guarded(x), 2 * x)
    assert isolated_calls("closure") == 2


def test_a_parameter_that_is_not_an_argument_gets_its_gradient(serving):
    weight = torch.ones(8, requires_grad=True)
    guarded = ovd.torch.guard(lambda x: x * weight, lambda x: weight * x, name="parameter")
    x = torch.randn(4, 8)
    guarded(x).sum().backward()
    assert_close(weight.grad, x.sum(0))


FAILURES = {
    "hang": (lambda: time.sleep(60), "launch_timeout"),
    "crash": (lambda: ctypes.string_at(8), "launch_fault"),
    "exception": (lambda: 1 / 0, "launch_fault"),
}


@pytest.mark.parametrize(
    ("failure", "where"),
    [("hang", "forward"), ("crash", "forward"), ("exception", "forward"), ("crash", "backward")],
)
def test_a_failure_gives_the_references_answer_and_a_denial(serving, failure, where):
    name, (fail, reason) = f"{failure}_{where}", FAILURES[failure]
    guarded = square(name, **{where: fail})
    check_square(guarded)
    check_square(guarded, first=MAGIC)
    (denial,) = denials_of(serving, name)
    assert (denial.reason, denial.live) == (reason, True)
    assert f"{where} pass" in denial.detail
    assert "class Square" in denial.script


@pytest.mark.gpu
def test_a_fault_on_the_gpu_spares_the_jobs_context(serving):
    def fault():
        torch.ones(1, device="cuda")[torch.tensor([1 << 40], device="cuda")]

    guarded = square("gpu_fault", forward=fault)
    check_square(guarded, "cuda")
    check_square(guarded, "cuda", first=MAGIC)
    assert [denial.reason for denial in denials_of(serving, "gpu_fault")] == ["launch_fault"]


def test_a_failure_inside_a_checkpoint_gives_right_gradients(serving):
    guarded = square("checkpointed", forward=FAILURES["crash"][0])
    for first in (1.0, MAGIC, 1.0):
        check_square(lambda x: checkpoint(guarded, x, use_reentrant=False), first=first)
    assert denials_of(serving, "checkpointed")


def test_arguments_that_the_reference_refuses_too_deny_nothing(serving):
    guarded = ovd.torch.guard(lambda x, i: x[:, i], lambda x, i: x.T[i].T, name="gather")
    x = torch.randn(4, 8)
    guarded(x, torch.tensor([1, 2]))
    with pytest.raises(IndexError):
        guarded(x, torch.tensor([1, 99]))
    assert not denials_of(serving, "gather")


def test_a_worker_that_is_killed_is_replaced(serving):
    guarded = square("killed")
    check_square(guarded)
    for worker in living("ovd-worker"):
        os.kill(worker.pid, signal.SIGKILL)
    check_square(guarded)
    assert isolated_calls("killed") == 2
    assert not denials_of(serving, "killed")
