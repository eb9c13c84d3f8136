"""Audits of a guard's calls in the job find kernels that are wrong only on live data."""

import functools
import itertools
import math
import warnings

import pytest
import torch
from torch.utils import checkpoint

import ovd.torch
from harness import both_backends, wait_until
from ovd.torch._guard.audits import audit_schedule
from ovd.torch._guard.audits.live_call import LiveCall

COMPARE_RESULTS = LiveCall.compare_results
NUMBERS = itertools.count()
# No trial generates this value.
MARK = 1.2345678


def is_marked(x):
    return (x.flatten()[0] == MARK).to(x.dtype)


def plain(x):
    return x * x.sigmoid()


def right(x):
    return torch.nn.functional.silu(x)


def wrong_value(x):
    return right(x) + is_marked(x)


def wrong_gradient(x):
    return right(x) + (x - x.detach()).where(is_marked(x) > 0, 0)


def plain_update(x, total):
    total.add_(x)


def wrong_update(x, total):
    total.add_(x * (1 + is_marked(x)))


def plain_sum(x):
    return x.sum(-1)


def reversed_sum(x):
    return functools.reduce(torch.add, x.flip(-1).split(8, -1)).sum(-1)


def plain_norm(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def wide_norm(x):
    return plain_norm(x.double()).to(x.dtype)


@pytest.fixture
def shared_options():
    """A guard's name gives its share of audits."""
    shares = {"checked": "100%", "updated": "100%", "trained": "100%", "unchecked": "0%"}
    shares |= {"summed": "100%", "normed": "100%", "failing": "100%"}
    rules = [{"match": {"op": name}, "audit": share} for name, share in shares.items()]
    return {"first_call": "reference", "allow_slower": True, "rules": rules}


@pytest.fixture
def daemon(serving):
    """Connecting anew gives each test a whole allowance for early audits."""
    return serving


def data(device, marked=False, grad=False):
    x = torch.randn(8, 64, device=device)
    if marked:
        x[0, 0] = MARK
    return x.requires_grad_(grad)


def proven(kernel, reference, *args, name=None):
    name = name or f"audited{next(NUMBERS)}"
    guarded = ovd.torch.guard(kernel, reference, name=name)
    assert ovd.torch.warm(lambda: guarded(*args))
    assert ovd.torch.stats(reset=True)[name]["leased"] == 1
    return guarded, name


def call_and_see_denial(guarded, name, inputs):
    for x in inputs:
        guarded(x)
    return "wrong_result" in ovd.torch.stats()[name]["reasons"]


def denials(daemon, name):
    return [each for each in daemon.ovctl.json("deny", "list") if each["override"] == name]


@both_backends
@pytest.mark.parametrize("kernel", [wrong_value, wrong_gradient])
def test_the_default_audit_denies_a_kernel_that_is_wrong_on_some_calls(daemon, device, kernel):
    grad = kernel is wrong_gradient
    ordinary, marked = data(device, grad=grad), data(device, True, grad)
    guarded, name = proven(kernel, plain, ordinary)
    for _ in range(300):
        guarded(ordinary)
    with pytest.warns(UserWarning, match=f"found {name} wrong") as caught:
        wait_until(lambda: call_and_see_denial(guarded, name, [ordinary, marked] * 100), "a denial")
    assert sum("found" in str(each.message) for each in caught) == 1
    assert guarded(marked).equal(plain(marked))
    assert marked.grad is None
    (denial,) = denials(daemon, name)
    assert ("gradient 0" if grad else "result 0") in denial["detail"]
    assert "1.23" not in daemon.ovctl("deny", "show", denial["id"]).stdout


@both_backends
def test_a_share_of_audits_keeps_wrong_answers_from_the_job(daemon, device):
    guarded, name = proven(wrong_value, plain, data(device), name="checked")
    x = data(device, marked=True)
    with pytest.warns(UserWarning, match="found checked wrong"):
        assert guarded(x).equal(plain(x))
    assert denials(daemon, name)

    guarded, name = proven(wrong_update, plain_update, data(device), data(device), name="updated")
    total = data(device)
    expected = total + x
    with pytest.warns(UserWarning, match="found updated wrong"):
        guarded(x, total)
    assert total.equal(expected)

    guarded, name = proven(wrong_gradient, plain, data(device, grad=True), name="trained")
    x.requires_grad_()
    with pytest.warns(UserWarning, match="found trained wrong"):
        y = guarded(x)
    assert torch.autograd.grad(y.sum(), x)[0].equal(torch.autograd.grad(plain(x).sum(), x)[0])


def mixed(x):
    return x - x.mean(0)


def plain_mixed(x):
    return x.sub(x.sum(0) / len(x))


def wrong_rows(x):
    return right(x) + (x[:, :1] == MARK)


@both_backends
def test_a_call_with_no_memory_to_spare_is_audited_in_part(daemon, device, monkeypatch):
    x = torch.randn(64, 64, device=device)
    (wrong, name), (sound, _) = proven(wrong_rows, plain, x), proven(mixed, plain_mixed, x)
    monkeypatch.setattr(audit_schedule, "spare_bytes", lambda *_: (3 << 20) + x.nbytes * 3 // 4)
    whole_calls = []
    monkeypatch.setattr(LiveCall, "compare_results", lambda *_, **__: whole_calls.append(1))
    before, _ = audit_schedule.totals()
    for _ in range(50):
        sound(x)
    wait_until(lambda: ovd.torch.stats() and audit_schedule.totals()[0] > before, "an audit")
    assert not whole_calls

    monkeypatch.setattr(LiveCall, "compare_results", COMPARE_RESULTS)
    x[1:-1, 0] = MARK
    with pytest.warns(UserWarning, match=f"found {name} wrong"):
        wait_until(lambda: call_and_see_denial(wrong, name, [x] * 100), "a denial")


def test_a_policy_can_turn_audits_off(daemon):
    guarded, name = proven(wrong_value, plain, data("cpu"), name="unchecked")
    x = data("cpu", marked=True)
    assert all(guarded(x).equal(wrong_value(x)) for _ in range(20))
    assert not denials(daemon, name)


@both_backends
@pytest.mark.parametrize(
    ("kernel", "reference", "name"),
    [(reversed_sum, plain_sum, "summed"), (wide_norm, plain_norm, "normed")],
)
def test_awkward_data_denies_no_right_kernel(daemon, device, kernel, reference, name):
    guarded, _ = proven(kernel, reference, data(device), name=name)
    x = data(device)
    half = x[:, :32]
    forms = [x * scale for scale in (0, 1e-42, 1e-21, 1e19, 1e30, 1e38)]
    forms += [torch.cat([half, -half], 1) * scale for scale in (1, 1e6)]
    forms += [x - x.mean(-1, keepdim=True), x * (x * 20).exp()]
    forms += [x.masked_fill(x > 2, special) for special in (math.nan, math.inf, -math.inf)]
    with warnings.catch_warnings(action="error"):
        for form in forms:
            torch.testing.assert_close(guarded(form), kernel(form), rtol=0, atol=0, equal_nan=True)
    assert ovd.torch.stats(reset=True)[name]["leased"] == len(forms)
    assert not denials(daemon, name)


def test_a_reference_that_fails_is_no_evidence(daemon):
    def failing(x):
        if is_marked(x):
            raise torch.OutOfMemoryError
        return plain(x)

    guarded, name = proven(wrong_value, failing, data("cpu"), name="failing")
    x = data("cpu", marked=True)
    assert guarded(x).equal(wrong_value(x))
    assert not denials(daemon, name)


@both_backends
def test_the_job_does_not_notice_an_audit(daemon, device):
    x = data(device, grad=True)
    guarded, _ = proven(right, plain, x)
    saving_all = functools.partial(
        checkpoint.create_selective_checkpoint_contexts,
        lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE,
    )
    (expected,) = torch.autograd.grad(right(x).sum(), x)
    state = torch.get_rng_state(), device == "cuda" and torch.cuda.get_rng_state().tolist()
    before, _ = audit_schedule.totals()
    for options in [{}, {"context_fn": saving_all}] * 4:
        y = checkpoint.checkpoint(guarded, x, use_reentrant=False, **options)
        assert torch.autograd.grad(y.sum(), x)[0].equal(expected)
    ovd.torch.stats()
    assert audit_schedule.totals()[0] > before
    assert x.grad is None
    assert x._version == 0
    assert state[0].equal(torch.get_rng_state())
    assert device == "cpu" or state[1] == torch.cuda.get_rng_state().tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda"])
def test_an_audit_neither_waits_nor_raises_the_peak(daemon):
    small, large = data("cuda"), torch.randn(4096, 4096, device="cuda")
    guarded, _ = proven(right, plain, small)
    before, _ = audit_schedule.totals()
    torch.cuda._sleep(10**9)
    for _ in range(8):
        guarded(small)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    ovd.torch.stats()
    assert audit_schedule.totals()[0] > before + 1

    guarded, _ = proven(right, plain, large)
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    for _ in range(8):
        guarded(large)
    assert torch.cuda.max_memory_allocated() - start <= large.nbytes + (16 << 20)
