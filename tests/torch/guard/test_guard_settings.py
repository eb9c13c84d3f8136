"""A kernel whose settings change after its first call: in place, or as a notebook's cell is run."""

import gc
import itertools
import sys
import weakref
from collections import Counter

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ovd.torch
from ovd.torch._guard.functions import identity, watch
from ovd.torch._guard.records import Options, Pair

NUMBERS = itertools.count()

# A kernel, and an edit that changes its result.
CHANGES = {
    "global": ("G = 2\ndef kernel(x): return x * G", "G = 3"),
    "helper": ("def f(): return 2\ndef kernel(x): return x * f()", "def f(): return 3"),
    "code": ("def kernel(x): return x * 2", "kernel.__code__ = (lambda x: x * 3).__code__"),
    "attribute": ("c = Namespace(g=2)\ndef kernel(x): return x * c.g", "c.g = 3"),
    "passed on": (
        "c = Namespace(a=Namespace(g=2))\ndef f(c): return c.a.g\ndef kernel(x): return x * f(c)",
        "c.a.g = 3",
    ),
    "getattr": ("c = Namespace()\ndef kernel(x): return x * getattr(c, 'g', 2)", "c.g = 3"),
    "class": ("class C: g = 2\ndef kernel(x): return x * C.g", "C.g = 3"),
    "hidden": ("class C: g = 2\nc = C()\ndef kernel(x): return x * c.g", "c.g = 3"),
    "base": ("class B: g = 2\nclass C(B): pass\ndef kernel(x): return x * C.g", "C.g = 3"),
    "slot": (
        "@dataclass(slots=True)\nclass C: g: int\nc = C(2)\ndef kernel(x): return x * c.g",
        "c.g = 3",
    ),
    "module": ("def kernel(x): return x * options.G", "options.G = 3"),
    "import": ("def kernel(x):\n from options import G\n return x * G", "options.G = 3"),
    "imported function": (
        "def kernel(x):\n from options import gain\n return x * gain()",
        "options.G = 3",
    ),
    "wrapper": ("kernel = options.wrapped", "kernel.set(3)"),
    "dict": ("d = {'g': 2}\ndef kernel(x): return x * d['g']", "d['g'] = 3"),
    "new key": ("d = {}\ndef kernel(x): return x * d.get('g', 2)", "d['g'] = 3"),
    "any key": ("d = {4: 2}\ndef kernel(x): return x * d[len(x)]", "d[4] = 3"),
    "list": ("s = [[1, 2]]\ndef kernel(x): return x * s[0][-1]", "s[0][1] = 3"),
    "set": ("s = {2}\ndef kernel(x): return x * max(s)", "s.add(3)"),
    "cell": (
        "def make(g):\n def set(n):\n  nonlocal g; g = n\n return (lambda x: x * g), set\n"
        "kernel, set = make(2)",
        "set(3)",
    ),
    "method": (
        "class C:\n def __init__(self): self.set(2)\n def set(self, g): self.g = g\n"
        " def run(self, x): return x * self.g\nc = C()\nkernel = c.run",
        "c.set(3)",
    ),
    "set by forward": (
        "class M(nn.Module):\n g = 2\n def run(self, x): return x * self.g\n"
        " def forward(self, g): self.g = g\nm = M()\nkernel = m.run",
        "m(3)",
    ),
    "beside a counter": (
        "class C:\n c = Namespace(g=2, n=0)\n def __call__(self, x):\n  self.c.n += 1\n"
        "  return x * self.c.g\nkernel = C()",
        "kernel.c.g = 3",
    ),
    "training": (
        "class M(nn.Module):\n def forward(self, x): return x * (3 - self.training)\n"
        "kernel = nn.Sequential(M())",
        "kernel.eval()",
    ),
    "installed module": ("kernel = nn.Threshold(9, 2)", "kernel.value = 3"),
    "submodule": (
        "kernel = nn.Sequential(nn.Threshold(9, 2))",
        "kernel[0] = nn.Threshold(9, 3)",
    ),
    "hook": (
        "kernel = nn.Threshold(9, 2)",
        "kernel.register_forward_hook(lambda m, x, y: x[0] * 3)",
    ),
    "shape": (
        "w = torch.ones(2)\ndef kernel(x): return x * w.sum()",
        "w.data = torch.ones(3)",
    ),
    "frozen": ("kernel = nn.Linear(4, 4)", "kernel.requires_grad_(False)"),
    "partial": ("kernel = partial(torch.mul, other=2)", "kernel.keywords['other'] = 3"),
    "default": ("def kernel(x, g=2): return x * g", "kernel.__defaults__ = (3,)"),
    "keyword": ("def kernel(x, *, g=2): return x * g", "kernel.__kwdefaults__['g'] = 3"),
    "function": ("def kernel(x): return x * kernel.g\nkernel.g = 2", "kernel.g = 3"),
    "decorated": ("G = 2\n@torch.no_grad()\ndef kernel(x): return x * G", "G = 3"),
    "apply": (
        "class F(torch.autograd.Function):\n g = 2\n @staticmethod\n"
        " def forward(ctx, x): return x * F.g\nkernel = F.apply",
        "F.g = 3",
    ),
    "custom op": (
        "G = 2\n@torch.library.custom_op('settings::op', mutates_args=())\n"
        "def op(x: torch.Tensor) -> torch.Tensor: return x * G\n"
        "def kernel(x): return torch.ops.settings.op(x)",
        "G = 3",
    ),
}
OPTIONS = """
import functools
G = 2
def gain(): return G
def scaled(function, g=2):
    @functools.wraps(function)
    def wrapper(x): return function(x) * g
    def set(value):
        nonlocal g; g = value
    wrapper.set = set
    return wrapper
@scaled
def wrapped(x): return x
"""
HEADING = """
import options, torch
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from torch import nn
"""


@pytest.fixture
def shared_options():
    return {"first_call": "wait", "allow_slower": True, "audit": "0%"}


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Runs source as a notebook would, and gives its globals."""
    (tmp_path / "options.py").write_text(OPTIONS)
    monkeypatch.syspath_prepend(tmp_path)

    def run(source):
        exec(HEADING + source, names := {"__name__": "__main__"})
        return names

    yield run
    sys.modules.pop("options", None)


class Watched:
    """A kernel under watch, with no trials. A call gives the identity that it was served under."""

    def __init__(self, names):
        self.names, self.starts, self.changes = names, 0, Counter()
        self.pair = Pair("k", names["kernel"], torch.abs, Options())
        self.start()((torch.ones(4),), {})

    def start(self):
        self.starts += 1
        code = identity.identity(self.pair)

        def call(args, kwargs):
            self.pair.kernel(*args)
            return code

        self.call = watch.around(call, lambda *_: True, self.pair, self.changes, self.start)
        return self.call

    def after(self, source=""):
        exec(source, self.names)
        return self.call((torch.ones(4),), {})


@pytest.mark.parametrize("how", CHANGES)
def test_a_changed_setting_is_a_new_identity(define, how):
    source, edit = CHANGES[how]
    watched = Watched(define(source))
    first = watched.after()
    assert watched.starts == 1
    assert watched.after(edit) != first
    assert watched.after() == identity.identity(watched.pair)
    assert watched.starts == 2


TUNED = """
import triton, triton.language as tl
tuner = triton.autotune([triton.Config({"B": b}) for b in (16, 32)], key=[])(triton.jit(tl.cdiv.fn))
def kernel(x): return x.is_cuda and tuner[(1,)](x)
"""


@pytest.mark.parametrize(
    "edit",
    [
        "tuner.configs = tuner.configs[:1]",
        "tuner.configs.append(triton.Config({'B': 64}))",
        "tuner.configs[1].kwargs['B'] = 64",
        "tuner.configs[0].num_warps = 8",
    ],
)
def test_an_autotuner_s_configurations_are_settings(define, edit):
    pytest.importorskip("triton")
    watched = Watched(define(TUNED))
    assert watched.after() == watched.after("tuner.cache[1] = 1") != watched.after(edit)


def test_a_setting_beyond_the_bound_is_checked_in_its_turn(define):
    watched = Watched(define("s = [0] * 200\ndef kernel(x): return x * s[-1]"))
    first = watched.after()
    assert first != [watched.after("s[-1] = 1") for _ in range(14)][-1]


DATA = """
c, d, log, cache = Namespace(n=0, x=0.0, t=torch.ones(4), unread=0), {"k": 1, "unread": 0}, [], {}
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = self.step = 0
        self.w = nn.Parameter(torch.ones(4))
    def report(self): return self.step
    def forward(self, x):
        self.calls += 1
        rows = len(log)
        self.most = rows
        log.append(self.calls)
        alias = cache
        alias[self.calls] = x
        return x * self.most * self.w * c.n * c.x * c.t.sum() * d["k"]
kernel = Layer()
"""


@pytest.mark.parametrize(
    ("edit", "states"),
    [
        ("", 1),
        ("c.unread = d['unread'] = kernel.step = {}", 1),
        ("d['log{}'] = 1", 1),
        ("kernel.eval() if {} % 2 else kernel.train()", 1),
        ("c.t, kernel.w = torch.randn(4), nn.Parameter(torch.randn(4))", 1),
        ("c.x, c.n = float('0'), int('0')", 1),
        ("c = Namespace(**vars(c))", 1),
        ("c.x = 0.9 ** {}", 3),
        ("c.t = torch.ones(4 + {})", 4),
        ("c.n += 1", 5),
        ("c = Namespace(**vars(c)); c.n += 1", 5),
        ("c.n = {} ** 2", 16),
        ("c.n = 1000 * ({} % 3)", 3),
    ],
)
def test_data_costs_few_identities(define, edit, states):
    watched = Watched(define(DATA))
    for step in range(1, 40):
        watched.after(edit.format(step))
    assert watched.starts == states


@pytest.mark.parametrize(
    ("edit", "states"),
    [("d = {{{0}: 1}}", 4), ("d = {{i: {0} >> i & 1 for i in range(8)}}", 32)],
)
def test_a_dict_that_is_never_the_same_is_data(define, edit, states):
    watched = Watched(define(edit.format(0) + "\ndef kernel(x): return x * sum(d.values())"))
    for step in range(1, 80):
        watched.after(edit.format(step))
    assert watched.starts == states


def test_layers_that_differ_in_what_they_do_not_read_share_an_identity(define):
    watched = Watched(define(DATA))
    first = identity.identity(watched.pair)
    watched.after("kernel.step = kernel.index = 7")
    assert identity.identity(watched.pair) == first


def test_going_back_and_forth_lists_no_settings_and_is_never_data(define, monkeypatch):
    watched = Watched(define(CHANGES["training"][0]))
    both = [watched.after("kernel.eval()"), watched.after("kernel.train()")]
    monkeypatch.delattr(watch, "Settings")
    for _ in range(300):
        assert [watched.after("kernel.eval()"), watched.after("kernel.train()")] == both


def test_a_replaced_module_s_weights_are_freed(define):
    watched = Watched(define("kernel = nn.Sequential(nn.Linear(4, 4))"))
    weight = weakref.ref(watched.pair.kernel[0].weight)
    watched.after("kernel[0] = nn.Linear(4, 8)")
    gc.collect()
    assert weight() is None


def test_an_installed_package_s_functions_need_no_watch():
    pair = Pair("k", torch.nn.functional.rms_norm, torch.rms_norm, Options())
    assert watch.around(print, all, pair, Counter(), abs) is print


@pytest.fixture
def name():
    return f"settings{next(NUMBERS)}"


def served_by(name):
    counts = ovd.torch.stats(reset=True)[name]["served_by"]
    return {"kernel" if each == name else each for each in counts}


def trials(daemon):
    return daemon.ovctl.json("status")["counters"]["trials"]


@pytest.mark.parametrize("how", ["helper", "attribute", "import", "wrapper"])
def test_a_changed_kernel_is_tried_and_the_old_one_keeps_its_proof(serving, define, name, how):
    (source, edit), x = CHANGES[how], torch.randn(4, 8)
    names, before = define(source), trials(serving)
    guarded = ovd.torch.guard(names["kernel"], lambda x: x + x, name=name)
    for cell, expected in [(edit.replace("3", "2"), "kernel"), (edit, "reference")] * 2:
        exec(cell, names)
        assert torch.equal(guarded(x), x + x)
        assert served_by(name) == {expected}
    assert trials(serving) - before == 2


def test_a_setting_that_cannot_be_sent_gives_the_reference(serving, define, name):
    names, x = define(CHANGES["passed on"][0]), torch.randn(4, 8)
    guarded = ovd.torch.guard(names["kernel"], lambda x: x + x, name=name)
    guarded(x)
    exec("c.a.g = (each for each in ())", names)
    with pytest.warns(UserWarning, match=r"c\.a\.g, a generator, cannot be sent"):
        assert torch.equal(guarded(x), x + x)


# The kernel saves other tensors than the reference, and is wrong with a block of 64.
CHECKPOINTED = """
c = Namespace(block=32)
def kernel(x): return (x * x * x if c.block != 64 else x * x)
def reference(x): return x ** 3
"""


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("when", ["before the backward pass", "between two", "inside"])
def test_a_change_does_not_upset_a_checkpoint(serving, define, name, when, reentrant):
    names = define(CHECKPOINTED)
    guarded, config = ovd.torch.guard(names["kernel"], names["reference"], name=name), names["c"]
    x = torch.rand(4, 8, requires_grad=True)

    def run(function=guarded):
        return checkpoint(function, x, use_reentrant=reentrant)

    def layer(x):
        y, config.block = guarded(x), 64
        y, config.block = y + guarded(x), 32
        return y

    run()
    if when == "inside":
        y = run(layer)
    else:
        y = run() + run() if when == "before the backward pass" else run()
        config.block = 16
        if when == "between two":
            serving.ovctl("deny", "add", name)
            y = y + run()
    y.sum().backward()
    torch.testing.assert_close(x.grad, 6 * x.detach() ** 2)
