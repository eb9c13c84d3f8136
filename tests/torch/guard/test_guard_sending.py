"""What a worker receives, and the identity under which it is tried."""

import functools
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import textwrap
import threading

import pytest
import torch

from ovd.torch._guard.functions import sending
from ovd.torch._guard.functions.identity import identity
from ovd.torch._guard.records import GuardError, Options, Pair

# Loads each pair that it is given, and prints what its kernel and the gradient make of [1, 2].
WORKER = """
import json, pickle, sys, torch
from ovd.torch._guard.functions import sending
results = {}
for name, sent in pickle.load(sys.stdin.buffer).items():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    y = sending.loads(sent).kernel(x)
    is_text = isinstance(y, str)
    results[name] = y if is_text else [y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()]
print(json.dumps(results))
"""

JOB = """
import functools, pickle, subprocess, sys, json, torch, triton, triton.language as tl
from ovd.torch._guard.functions import sending
from ovd.torch._guard.records import Options, Pair
sys.path[:0] = ["lib", "site-packages"]
import helpers

def late(x): return x * DEFINED_LATER
DEFINED_LATER = 3

def scaled(factor): return lambda x: x * factor

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy): return dy * 3 * ctx.saved_tensors[0] ** 2

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(2, 2)
    def forward(self, x): return self.inner(x)

@torch.library.custom_op("sent::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor: return x * 2
twice.register_autograd(lambda ctx, dy: dy * 2)

@functools.lru_cache
def factor(): return 4

@getattr(torch.jit, "script", functools.partial)  # later releases have none
def scripted(x): return x * x

handles = {}
def cached(x):
    if "lock" not in handles:
        handles["lock"] = helpers.threading.Lock()
    return x + 1

def kept_on_function(x):
    kept_on_function.compiled.setdefault("key", helpers.threading.Lock())
    return x + 2
kept_on_function.compiled = {}

class Lazy:
    handle = None
    def __call__(self, x):
        global first_handle
        self.handle = self.handle or helpers.threading.Lock()
        first_handle = first_handle or helpers.threading.Lock()
        with self.handle, first_handle:
            return x + 3
lazy, first_handle = Lazy(), None

import fast_library
stock_inner = fast_library.inner
fast_library.inner = lambda x: stock_inner(x) * 9

WIDTH = tl.constexpr(8)
DEFAULT = tl.constexpr(2)

@triton.jit
def inner(x): return x * WIDTH

@triton.autotune([triton.Config({"BLOCK": b}) for b in (16, 32)], key=["n"], restore_value=["p"])
@triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})
@triton.jit(do_not_specialize=["n"])
def outer(p, n, BLOCK: tl.constexpr, EVEN: tl.constexpr, K: tl.constexpr = DEFAULT):
    i = tl.arange(0, BLOCK)
    tl.store(p + i, inner(tl.load(p + i)) * K + helpers.shift(1.0))

def compiled_hash(x):
    signature = {"p": "*fp32", "n": "i32"} | dict.fromkeys(["BLOCK", "EVEN", "K"], "constexpr")
    source = triton.compiler.ASTSource(outer.fn.fn, signature, {"BLOCK": 16, "EVEN": True, "K": 2})
    return triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).hash

helpers.SCALE, helpers.Tiles.WIDTH = 7, 3
cached(0), kept_on_function(0), lazy(0)
kernels = {
    "later global": late, "closure": scaled(5), "apply": Cube.apply, "module": Layer(),
    "partial": functools.partial(torch.mul, other=6), "aten": torch.ops.aten.neg.default,
    "custom op": twice, "through torch.ops": lambda x: torch.ops.sent.twice(x),
    "library op": lambda x: torch.ops.helped.thrice(x), "lru_cache": lambda x: x * factor(),
    "filled cache": cached, "assigned global": helpers.scale, "edited file": helpers.add,
    "triton": compiled_hash, "script": scripted, "cache on a function": kept_on_function,
    "filled attribute": lazy, "patched library": fast_library.outer,
}
sent = {name: sending.dumps(Pair(name, each, abs, Options())) for name, each in kernels.items()}
source = open(helpers.__file__).read()
open(helpers.__file__, "w").write(source.replace("x + 10", "x + 2000"))
worker = subprocess.run([sys.executable, "-c", sys.argv[1]], input=pickle.dumps(sent), stdout=-1)
expected = {}
for name, kernel in kernels.items():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    y = kernel(x)
    is_text = isinstance(y, str)
    expected[name] = y if is_text else [y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()]
print(json.dumps([json.loads(worker.stdout), expected, sending.modules(sent["triton"])]))
"""

HELPERS = """
import threading, torch, triton
SCALE, lock = 1, threading.Lock()
def scale(x):
    with lock:
        return x * SCALE * Tiles.WIDTH
class Tiles:
    WIDTH = 1
def add(x): return x + 10
@triton.jit
def shift(x): return x + 10
library = torch.library.Library("helped", "DEF")
library.define("thrice(Tensor x) -> Tensor")
library.impl("thrice", lambda x: x * 3, "CompositeImplicitAutograd")
"""

LIBRARY = """
def inner(x): return x + 1
def outer(x): return inner(x)
"""


def python(*args, cwd, **options):
    env = {**os.environ, "TRITON_CACHE_DIR": str(cwd / "triton"), **options.pop("env", {})}
    done = subprocess.run([sys.executable, *args], cwd=cwd, env=env, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout, done.stderr.decode()
    return json.loads(done.stdout)


def pair_of(kernel, **options):
    return Pair("k", kernel, torch.abs, Options(**options))


def test_a_worker_runs_what_the_job_has(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/helpers.py").write_text(HELPERS)
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/fast_library.py").write_text(LIBRARY)
    (tmp_path / "job.py").write_text(JOB)
    got, expected, modules = python("job.py", WORKER, cwd=tmp_path)
    assert got == expected
    assert "triton" in modules
    assert "helpers" not in modules


CUTE_JOB = """
import json, pickle, subprocess, sys, cutlass, cutlass.cute as cute
from ovd.torch._guard.functions import identity, sending
from ovd.torch._guard.records import Options, Pair

@cute.kernel
def triple(a: cute.Tensor):
    i, _, _ = cute.arch.thread_idx()
    if i < 4:
        a[i] = a[i] * 3

@cute.jit
def launch(a: cute.Tensor):
    triple(a).launch(grid=(1, 1, 1), block=(32, 1, 1))

def kernel(x):
    cute.compile(launch, cute.runtime.make_fake_compact_tensor(cutlass.Float32, (4,)))
    return "compiled"

pair = Pair("k", kernel, abs, Options())
identities, sent = {identity.identity(pair)}, {"before": sending.dumps(pair)}
kernel(0)
identities.add(identity.identity(pair))
sent["after"] = sending.dumps(pair)
worker = subprocess.run([sys.executable, "-c", sys.argv[1]], input=pickle.dumps(sent), stdout=-1)
print(json.dumps([len(identities), json.loads(worker.stdout)]))
"""


@pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="needs the CuTe DSL")
def test_a_cute_kernel_is_the_same_once_the_job_has_compiled_it(tmp_path):
    (tmp_path / "job.py").write_text(CUTE_JOB)
    env = {"CUTE_DSL_DRYRUN": "1", "CUTE_DSL_ARCH": "sm_90a"}
    results = {"before": "compiled", "after": "compiled"}
    assert python("job.py", WORKER, cwd=tmp_path, env=env) == [1, results]


def halve(x):
    return x * HALF


HALF = 0.5


def test_a_module_that_pytest_loaded_is_sent_by_value():
    sent = sending.dumps(pair_of(halve))
    loaded = sending.loads(sent).kernel
    assert loaded.__globals__ is not globals()
    assert loaded(4) == 2
    assert loaded.__code__.co_filename == __file__


LOCK = threading.Lock()


class Holder:
    def __init__(self):
        self.state = {"log": (each for each in ())}

    def __call__(self, x):
        return x


def locked(x):
    with LOCK:
        return x


def closure(mutex):
    def kernel(x):
        return mutex and x

    return kernel


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        (lambda x: locked(x), "locked's global variable LOCK, a lock"),
        (closure(threading.RLock()), "kernel's variable mutex, a RLock"),
        (Holder(), "the kernel.state['log'], a generator"),
        (functools.partial(halve, x=LOCK), "the kernel.keywords['x'], a lock"),
    ],
)
def test_the_error_names_what_cannot_be_sent(kernel, named):
    for send in (sending.check, sending.dumps):
        with pytest.raises(GuardError) as error:
            send(pair_of(kernel))
        assert named in str(error.value)


def test_an_object_that_the_kernel_updates_is_not_taken_for_a_cache():
    log = hashlib.sha256()
    with pytest.raises(GuardError, match="variable log"):
        sending.check(pair_of(lambda x: log.update(x)))


def test_an_op_that_no_worker_can_define_is_an_error():
    library = torch.library.Library("unsent", "DEF")
    library.define("same(Tensor x) -> Tensor")
    with pytest.raises(GuardError, match=r"torch\.ops\.unsent\.same cannot be sent"):
        sending.dumps(pair_of(lambda x: torch.ops.unsent.same(x)))
    library._destroy()


KERNEL = """
import argparse, functools, logging, numpy, operator, torch, triton, triton.language as tl

EPS = 1e-6
TABLE = {"block": 64, "modes": {"a", "b", "c"}, "hits": 0}
args = argparse.Namespace(power=2, rank=0)
weight = torch.randn(4)
log = logging.getLogger("kernel")
cache, calls, sizes, total = {}, [0], [], 0
LIMIT = tl.constexpr(5)

@triton.jit
def clamp(x):
    return tl.minimum(x, LIMIT)

@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=[])
@triton.jit
def device_code(p, BLOCK: tl.constexpr):
    tl.store(p, clamp(tl.load(p)))

@functools.cache
def helper(n, bias=1):
    return n + 11 + bias

class Layer(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.count = gain, 0
    def set_gain(self, gain):
        self.gain = gain
    def forward(self, x):
        self.count += 1
        return x * self.gain

class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.gain = 2
        return x * 2
    @staticmethod
    def backward(ctx, dy):
        return dy * 2.0

def make(offset):
    runs = 0
    def kernel(x):
        global total
        nonlocal runs
        total, runs = total + 1, runs + 1
        calls[0] += 1
        TABLE["hits"] += 1
        sizes.append(len(x))
        cache[len(x)] = helper(len(x))
        log.debug("%s", __file__)
        if x.is_cuda:
            import lazily_imported
            device_code[(1,)](x)
        return Twice.apply(layer(x)) ** args.power * weight + EPS + TABLE["block"] + offset
    return kernel

layer = Layer(3)
kernel = make(17)
kernel.mode = ("fast", torch.Tensor.add, operator.itemgetter(0), numpy.exp, "cuda:0")
"""


@pytest.fixture
def identity_of(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.syspath_prepend(tmp_path)

    def load(source, lazy="A = 1", run=False):
        (tmp_path / "lazily_imported.py").write_text(lazy)
        file = tmp_path / f"kernel{len(os.listdir(tmp_path))}.py"
        file.write_text(source)
        names = {"__name__": "__main__", "__file__": str(file)}
        exec(compile(source, file, "exec"), names)
        if run:
            names["kernel"](torch.ones(4))
        return identity(pair_of(names["kernel"]))

    return load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1e-6", "1e-5"),
        ("64", "128"),
        ('"c"', '"d"'),
        ("power=2", "power=3"),
        ("randn(4)", "randn(1, 4)"),
        ("constexpr(5)", "constexpr(6)"),
        ("tl.minimum", "tl.maximum"),
        ('"BLOCK": 32', '"BLOCK": 64'),
        ("n + 11", "n + 12"),
        ("bias=1", "bias=2"),
        ("Layer(3)", "Layer(4)"),
        ("dy * 2.0", "dy * 3.0"),
        ("make(17)", "make(18)"),
        ('"fast"', '"exact"'),
        ("Tensor.add", "Tensor.mul"),
        ("itemgetter(0)", "itemgetter(1)"),
        ("numpy.exp", "numpy.log"),
    ],
)
def test_an_edit_is_a_new_identity(identity_of, old, new):
    assert old in KERNEL
    assert identity_of(KERNEL.replace(old, new)) != identity_of(KERNEL)


def test_a_module_that_the_kernel_imports_when_it_runs_counts(identity_of):
    first = identity_of(KERNEL)
    assert identity_of(KERNEL, lazy="A = 2") != first
    assert identity_of(KERNEL, lazy="# A comment.\nA = 1") == first


def test_options_count():
    variants = ({}, {"tolerance": 0.1}, {"overwrites": ("x",)}, {"make_valid": halve})
    assert len({identity(pair_of(halve, **each)) for each in variants}) == len(variants)


def test_comments_and_what_a_run_fills_do_not_count(identity_of):
    edited = "# A comment.\n" + KERNEL.replace("rank=0", "rank=1").replace(
        "cuda:0", "cuda:1"
    ).replace("def clamp(x):\n", 'def clamp(x):\n    """Text."""\n    # More.\n').replace(
        "bias=1):\n", 'bias=1):\n    """Text."""\n\n'
    )
    assert identity_of(edited, run=True) == identity_of(KERNEL)


def test_another_process_has_the_same_identity(identity_of, tmp_path):
    expected = identity_of(KERNEL)
    ending = """
        import json
        from ovd.torch._guard.functions.identity import identity
        from ovd.torch._guard.records import Options, Pair
        print(json.dumps(identity(Pair("other", kernel, torch.abs, Options()))))
    """
    (tmp_path / "job.py").write_text(KERNEL + textwrap.dedent(ending))
    assert python("job.py", cwd=tmp_path, env={"PYTHONHASHSEED": "7"}) == expected


def test_an_upgrade_of_an_installed_package_is_a_new_identity(tmp_path, monkeypatch):
    def installed(version):
        site = tmp_path / f"site{len(os.listdir(tmp_path))}"
        (site / f"fast_kernels-{version}.dist-info").mkdir(parents=True)
        (site / f"fast_kernels-{version}.dist-info/RECORD").write_text("fastk.py,sha256=0,1\n")
        (site / "fastk.py").write_text("def kernel(x): return x")
        monkeypatch.syspath_prepend(site)

        def kernel(x):
            import fastk

            return fastk.kernel(x)

        return identity(pair_of(kernel))

    assert installed("1.0") == installed("1.0") != installed("1.1")


def test_a_patch_of_an_installed_package_is_a_new_identity(monkeypatch):
    stock = identity(pair_of(pytest.approx))
    monkeypatch.setattr(sys.modules[pytest.approx.__module__], "_is_numpy_array", halve, False)
    assert identity(pair_of(pytest.approx)) != stock


def test_namesakes_in_one_package_differ():
    kernels = (torch.nn.Linear, torch.ao.nn.qat.Linear)
    assert len({identity(pair_of(each)) for each in kernels}) == 2
