"""The adapter of quack: its patching with a look-alike on the CPU, and its kernels on a GPU."""

import inspect
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import ovd.torch
from ovd.torch._adapters import patching


@pytest.fixture
def shared_options():
    return {"first_call": "wait", "allow_slower": True}


@pytest.fixture
def look_alike(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).with_name("look_alikes"))
    for name in [name for name in sys.modules if name.partition(".")[0] == "quack"]:
        monkeypatch.delitem(sys.modules, name)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "quack"]:
        del sys.modules[name]


def served():
    """The calls since the last time, by guard and by what served them."""
    stats = ovd.torch.stats(reset=True)
    return {n: op["served_by"] for n, op in stats.items() if "quack" in n and op["served_by"]}


def test_names_that_were_bound_before_are_guarded_once(look_alike, serving):
    from quack import rmsnorm, softmax
    from quack.rmsnorm import rmsnorm_fwd

    signature, code = inspect.signature(rmsnorm), rmsnorm.__code__
    with pytest.warns(UserWarning, match="quack.cross_entropy.*temperature"):
        ovd.torch.enable()
    x, weight = torch.randn(4, 24), torch.randn(24)
    expected = F.rms_norm(x, (24,), weight, 1e-6)

    torch.testing.assert_close(rmsnorm(x, weight=weight), expected)
    assert served() == {"quack.rmsnorm": {"quack.rmsnorm": 1}}
    torch.testing.assert_close(rmsnorm_fwd(x, weight)[0], expected)
    assert served() == {"quack.rmsnorm_fwd": {"quack.rmsnorm_fwd": 1}}
    compiled = torch.compile(lambda x: softmax(x) + 1, fullgraph=True, backend="eager")
    for result in (softmax(x), compiled(x) - 1):
        torch.testing.assert_close(result, x.softmax(-1))
    assert {each["reason"] for each in serving.ovctl.json("deny", "list")} == {"wrong_result"}
    assert inspect.signature(rmsnorm) == signature

    served()
    ovd.torch.disable()
    assert not torch.allclose(softmax(x), x.softmax(-1))
    torch.testing.assert_close(rmsnorm(x, weight), expected)
    assert not served()
    assert rmsnorm.__code__ is code


def test_each_call_reaches_what_would_be_chosen_for_it(serving):
    chosen = []

    def double(x):
        return x + x

    narrow, wide = (
        ovd.torch.guard(torch.neg, torch.neg, name="quack.narrow"),
        ovd.torch.guard(torch.abs, torch.abs, name="quack.wide"),
    )

    def choose(x):
        chosen.append(len(x[0]))
        return {4: narrow, 8: wide}.get(chosen[-1], double)

    entry = patching.entry_point(double, patching.Router(choose))
    ovd.torch.enable()
    for width in (4, 4, 4, 8, 2, 8, 4, 2):
        x = torch.randn(3, width)
        assert torch.equal(entry(x), {4: -x, 8: x.abs(), 2: 2 * x}[width])
    assert chosen == [4, 8, 2, 4, 2]
    assert served() == {"quack.narrow": {"quack.narrow": 4}, "quack.wide": {"quack.wide": 2}}


@pytest.mark.filterwarnings("ignore:ovd does not know")
def test_a_users_own_guard_takes_the_place_of_the_adapters(look_alike, serving):
    from quack import rmsnorm

    def reference(x, weight):
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    before = ovd.torch.guard(rmsnorm, reference, name="quack.mine")
    ovd.torch.enable()
    for norm in (before, ovd.torch.guard(rmsnorm, reference, name="quack.mine")):
        norm(torch.randn(4, 24), torch.randn(24))
        assert served() == {"quack.mine": {"quack.mine": 1}}


@pytest.mark.filterwarnings("ignore:ovd serves no")
def test_a_later_import_is_guarded_and_an_unknown_release_is_left(look_alike, use):
    ovd.torch.enable()
    assert "quack" not in sys.modules
    with pytest.warns(UserWarning, match="does not know this version of quack.cross_entropy"):
        import quack
    x, target = torch.randn(4, 8), torch.arange(4)
    torch.testing.assert_close(quack.cross_entropy(x, target, 1.0), F.cross_entropy(x, target))
    quack.softmax(x)
    assert ovd.torch.stats()["quack.softmax"]["stock"] == 1
    assert type(sys.modules["quack.softmax"].__loader__).__name__ == "SourceFileLoader"


def test_an_import_after_disable_is_left(look_alike, use):
    ovd.torch.enable()
    ovd.torch.disable()
    import quack

    assert not hasattr(quack.softmax, "__wrapped__")


@pytest.mark.gpu
def test_quacks_kernels_are_proven_and_a_ban_gives_the_same_answer(hooked):
    quack = pytest.importorskip("quack")
    x, other = torch.randn(2, 100, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight, target = torch.randn(1024, device="cuda"), torch.arange(100, device="cuda")
    calls = {
        "quack.rmsnorm": lambda: sum(quack.rmsnorm(x, weight, residual=other, prenorm=True)),
        "quack.softmax": lambda: quack.softmax(x),
        "quack.cross_entropy": lambda: quack.cross_entropy(x, target, reduction="none"),
    }

    def results(call):
        y = call()
        return y, *torch.autograd.grad(y, x, y.detach())

    for name, call in calls.items():
        expected = results(call)
        assert served() == {name: {name: 1}}, hooked.ovctl.json("deny", "list")
        hooked.ovctl("deny", "add", name)
        for ours, theirs in zip(results(call), expected, strict=True):
            assert ours.dtype == theirs.dtype
            assert (ours - theirs).abs().max() < 0.03 * theirs.abs().max()
        assert served() == {name: {"reference": 1}}
