"""A setting that the job changes between a guard's forward pass and its backward pass."""

import gc
import threading
import weakref

import pytest
import torch
from test_guard_settings import define, name, shared_options  # noqa: F401
from torch.utils.checkpoint import checkpoint

import ovd.torch
from harness import both_backends

# How a setting is defined, read, and changed from 2 to 3.
SETTINGS = {
    "global": ("G = 2", "G", "G = 3"),
    "helper": ("def f(): return 2", "f()", "def f(): return 3"),
    "attribute": ("c = Namespace(g=2)", "c.g", "c.g = 3"),
    "object": ("c = Namespace(g=2)", "c.g", "c = Namespace(g=3)"),
    "new attribute": ("c = Namespace(g=2)", "getattr(c, 'h', c.g)", "c.h = 3"),
    "lost attribute": ("c = Namespace(g=2)", "getattr(c, 'g', 3)", "del c.g"),
    "class": ("class C: g = 2", "C.g", "C.g = 3"),
    "base": ("class B: g = 2\nclass C(B): pass", "C.g", "C.g = 3"),
    "slot": ("@dataclass(slots=True)\nclass C: g: int\nc = C(2)", "c.g", "c.g = 3"),
    "module": ("", "options.G", "options.G = 3"),
    "new key": ("d = {}", "d.get('g', 2)", "d['g'] = 3"),
    "list": ("s = [1, 2]", "s[-1]", "s[1] = 3"),
    "longer list": ("s = [2]", "s[-1]", "s.append(3)"),
    "shorter list": ("s = [3, 2]", "s[-1]", "s.pop()"),
    "set": ("s = {2}", "max(s)", "s.add(3)"),
    "cell": ("f = (lambda g: lambda: g)(2)", "f()", "f.__closure__[0].cell_contents = 3"),
    "default": ("def f(g=2): return g", "f()", "f.__defaults__ = (3,)"),
}
KERNEL = """
{}
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2
    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        assert x[0, 0] != 77
        return dy * {}
kernel = Double.apply
"""


@pytest.fixture
def guard(serving, define, name):  # noqa: F811
    def make(how, more="def reference(x): return x + x"):
        names = define(KERNEL.format(*SETTINGS[how][:2]) + more)
        return ovd.torch.guard(names["kernel"], names["reference"], name=name), names

    yield make
    assert ovd.torch.stats()[name]["leased"]


def leaf(device="cpu"):
    return torch.rand(4, 8, device=device, requires_grad=True)


@pytest.mark.parametrize("how", SETTINGS)
def test_the_backward_pass_has_the_values_of_the_forward_pass(guard, how):
    (guarded, names), x = guard(how), leaf()
    y = guarded(x) + guarded(x)
    exec(SETTINGS[how][2], names)
    y.sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 4))
    assert eval(SETTINGS[how][1], names) == 3


@both_backends
def test_a_node_may_lie_deep_in_the_result(guard, device):
    source = """
def kernel(x):
    y = Double.apply(x)
    for _ in range(30):
        y = y + 0
    return {"y": [y]}
def reference(x): return {"y": [x + x]}
"""
    (guarded, names), x = guard("global", source), leaf(device)
    result, seen = guarded(x), []
    x.register_hook(lambda _: seen.append(names["G"]))
    names["G"] = 3
    result["y"][0].sum().backward()
    assert (x.grad.unique().tolist(), seen) == ([2], [3])


def test_the_job_gets_its_value_back_after_an_exception(guard):
    (guarded, names), x = guard("global"), leaf()
    guarded(x)
    x.data[0, 0] = 77
    y, names["G"] = guarded(x), 3
    with pytest.raises(AssertionError):
        y.sum().backward()
    assert names["G"] == 3


def test_a_value_that_the_reference_s_backward_pass_reads_is_meant(guard):
    source = "class Plain(Double): pass\nreference = Plain.apply"
    (guarded, names), x = guard("global", source), leaf()
    y, names["G"] = guarded(x), 3
    y.sum().backward()
    assert x.grad.unique().tolist() == [3]


@both_backends
def test_a_recomputation_inside_the_node_sees_the_job_s_values(guard, device):
    guarded, names = guard("global")
    x, seen = leaf(device), []

    def layer(x):
        seen.append(names["G"])
        return guarded(x.sin())

    y, names["G"] = checkpoint(layer, x, use_reentrant=False), 3
    with pytest.warns(UserWarning, match="recomputes it with the earlier ones"):
        y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach().cos())
    assert (seen, names["G"]) == ([2, 3], 3)


RECOMPUTED = """
c, seen = Namespace(block=32), []
def kernel(x):
    seen.append(c.block)
    return (x * x * x if c.block != 64 else x * x * (x + 1))
def reference(x): return x ** 3
"""


@pytest.mark.filterwarnings("ignore:.*recomputes it with the earlier ones")
@pytest.mark.parametrize(("block", "used"), [(16, 16), (64, 32)])
def test_a_recomputation_gets_a_new_value_only_if_it_is_proven(guard, block, used):
    (guarded, names), x = guard("global", RECOMPUTED), leaf()
    for _ in range(2):
        names["c"].block, x.grad = 32, None
        y = checkpoint(lambda x: guarded(x).square(), x, use_reentrant=False)
        names["c"].block = block
        y.sum().backward()
        torch.testing.assert_close(x.grad, 6 * x.detach() ** 5)
        assert (names["seen"][-2:], names["c"].block) == ([32, used], block)


def test_a_compiled_backward_pass_has_them_too(guard):
    (guarded, names), x = guard("global"), leaf()
    y, names["G"] = torch.compile(guarded, backend="aot_eager", fullgraph=True)(x), 3
    y.sum().backward()
    assert x.grad.unique().tolist() == [2]


def test_a_node_may_lie_only_behind_a_loss_that_the_call_leaves(guard):
    source = """
c = Namespace(loss=None)
def kernel(x):
    c.loss = Double.apply(x).sum()
    return x + 1
def reference(x):
    c.loss = (x + x).sum()
    return x + 1
"""
    (guarded, names), x = guard("global", source), leaf()
    guarded(x)
    names["G"] = 3
    names["c"].loss.backward()
    assert x.grad.unique().tolist() == [2]


def test_a_dict_keeps_its_order(guard):
    guarded, names = guard("new key")
    y = guarded(leaf())
    names["d"].update(a=1, b=2, c=3)
    y.sum().backward()
    assert list(names["d"]) == ["a", "b", "c"]


def test_values_stay_until_the_last_thread_has_left_its_node(guard):
    (guarded, names), inputs = guard("global"), [leaf(), leaf()]
    first, second = map(guarded, inputs)
    has_entered, has_left = threading.Event(), threading.Event()
    thread = threading.Thread(target=second.sum().backward)

    def in_first(_):
        thread.start()
        assert has_entered.wait(60)

    def in_second(_):
        has_entered.set()
        assert has_left.wait(60)

    first.grad_fn.register_prehook(in_first)
    second.grad_fn.register_prehook(in_second)
    names["G"] = 3
    first.sum().backward()
    has_left.set()
    thread.join()
    assert ([each.grad.unique().item() for each in inputs], names["G"]) == ([2, 2], 3)


def test_a_module_that_keeps_its_result_is_freed(serving, define, name):  # noqa: F811
    names = define(KERNEL.format("", 2))
    double = names["kernel"]

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.result = 1, None
            self.guarded = ovd.torch.guard(self.kernel, self.reference, name=name)

        def kernel(self, x):
            return double(x) * self.scale

        def reference(self, x):
            return 2 * x * self.scale

    layer = Layer()
    layer.result = layer.guarded(leaf()).sum()
    assert ovd.torch.stats()[name]["leased"] == 1
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None
