"""Runs the scripts that reproduce a guarded kernel's fault, in processes that cannot import ovd."""

import ctypes
import dataclasses
import enum
import functools
import os
import subprocess
import sys
import threading
import time

import pytest
import torch

from ovd.torch._guard.calls import call_class
from ovd.torch._guard.data import cases, inputs
from ovd.torch._guard.functions import sending
from ovd.torch._guard.records import Options, Pair, Verdict
from ovd.torch._guard.scripts import repro

# Forks for each script, so that PyTorch is imported once.
RUNNER = """
import gc, os, runpy, sys, torch._dynamo
sys.modules["ovd"] = None
torch.set_num_threads(1)
torch.autograd.grad(y := torch.ones(1, requires_grad=True), y, y)
gc.freeze()  # or each child takes a second to exit
for line in sys.stdin:
    path = line.strip()
    if not (child := os.fork()):
        os.dup2(os.open(path + ".out", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
        os.dup2(1, 2)
        runpy.run_path(path, run_name="__main__")
        sys.exit()
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture(scope="module")
def runner():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RUNNER], **pipes) as process:
        yield process


@pytest.fixture
def run(runner, tmp_path):
    def run_source(source):
        path = tmp_path / "repro.py"
        path.write_text(source)
        print(path, file=runner.stdin, flush=True)
        return int(runner.stdout.readline()), (tmp_path / "repro.py.out").read_text()

    return run_source


def script(kernel, reference, *args, reason="wrong_result", detail="", options=None, **kwargs):
    options = options or Options(parameters=("x", "w"))
    call = call_class.describe(args, kwargs, options)
    values = inputs.snapshot(call, args, kwargs)
    case = next(cases.cases(call, values, options))
    return repro.script(
        Pair("k", kernel, reference, options), call, values, case, Verdict(reason, detail)
    )


EPS = 1e-6


def norm(x, w):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + EPS).rsqrt()).to(x.dtype) * w


def faulty(fault):
    calls = 0

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            nonlocal calls
            calls += 1
            ctx.save_for_backward(x, w)
            Norm.last = x
            y = torch.empty_like(x)
            rows = len(x) - (fault == "unwritten row")
            y[:rows] = torch.nn.functional.rms_norm(x, w.shape, w, EPS)[:rows]
            if fault == "hang":
                time.sleep(10)
            elif fault == "crash":
                ctypes.string_at(0)
            elif fault == "overrun":
                ctypes.memset(y.data_ptr() + y.nbytes, 0, 2)
            elif fault == "read past the end":
                ctypes.string_at(x.data_ptr(), x.nbytes + 64)
            elif fault == "changed input":
                x.data[0, 0] = 0
            elif fault == "race" and calls == 9:
                y[1, 2] += 1
            return y * 1.015 if fault == "scale" else y

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, dy):
            with torch.enable_grad():
                x, w = (each.detach().float().requires_grad_() for each in ctx.saved_tensors)
                if fault == "shared state":
                    x = Norm.last.detach().float().requires_grad_()
                dx, dw = torch.autograd.grad(norm(x, w), (x, w), dy.float())
            if fault == "changed gradient":
                dy.data[0, 0] = 7
            return dx, dw * (2 if fault == "gradient" else 1)

    return Norm.apply


@pytest.mark.parametrize(
    ("fault", "reason", "shown"),
    [
        (None, "wrong_result", "The kernel passed here"),
        ("unwritten row", "wrong_result", "result at [8, 0] is nan"),
        ("scale", "wrong_result", "FAILED: result"),
        ("gradient", "wrong_result", "FAILED: the gradient of w"),
        ("shared state", "wrong_result", "FAILED: the gradient of x"),
        ("changed input", "stray_write", "the kernel changed x"),
        ("changed gradient", "stray_write", "changed the incoming gradient of result"),
        ("overrun", "stray_write", "wrote outside a tensor"),
        ("race", "nondeterministic", "result at [1, 2]"),
        ("hang", "compile_timeout", "in forward"),
        ("crash", "launch_fault", "Segmentation fault"),
        ("read past the end", "launch_fault", "Segmentation fault"),
    ],
)
def test_the_script_shows_the_fault(run, fault, reason, shown):
    x, w = (torch.randn(size).bfloat16().requires_grad_() for size in ((9, 64), 64))
    source = script(faulty(fault), norm, x, w, reason=reason, detail="took over 300 ms\nx = 1")
    status, output = run(source)
    assert shown in output
    assert (status == 0) == (fault is None)
    assert "def forward(ctx, x, w):" in source


class Mode(enum.Enum):
    SUM, MEAN = 1, 2


@dataclasses.dataclass
class Config:
    gain: float

    def doubled(self):
        return self.gain * 2


class Layer(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.inner, self.config, self.lock = torch.nn.Linear(4, 4), config, threading.Lock()

    def forward(self, x):
        return self.inner(x) * self.config.doubled()


@torch.library.custom_op("repro::shift", mutates_args=())
def shift(x: torch.Tensor, by: float) -> torch.Tensor:
    return x + by


@functools.cache
def fill(value=3):
    return value


@torch.no_grad()
def gather(x, picks, *, mode, by):
    rows = torch.ops.repro.shift(x["rows"], by)[picks]
    return {"y": rows.sum(0) if mode is Mode.SUM else rows.mean(0), "n": fill()}


@pytest.mark.parametrize("by", [1.0, 1.5])
def test_any_kind_of_function_and_argument_is_written_out(run, by):
    layer, names = Layer(Config(0.25)), {"torch": torch}
    exec("def no_source(x, by=1.0): return torch.add(x, by)", names)
    no_source, shifted = names["no_source"], functools.partial(gather, by=by)
    both = torch.randn(6, 8)
    source = script(
        lambda x, picks, mode: layer(shifted(x, picks, mode=mode)["y"]) + x["other"],
        lambda x, picks, mode: layer(no_source(x["rows"])[picks].sum(0)) + x["other"],
        {"rows": both[:, :4], "other": both[:, 4:]},
        torch.tensor([5, 0, 5, 2]),
        mode=Mode.SUM,
    )
    status, output = run(source)
    assert ("passed" if by == 1 else "FAILED: result") in output
    assert status == (by != 1)


def test_the_script_holds_none_of_the_jobs_values():
    secret, tokens = torch.full((3, 4), 0.7071067), torch.tensor([31337, 42424, 7, 7, 50001])
    secret[0, 0] = 0.1234567
    source = script(lambda x, w: x * secret, lambda x, w: x, secret.clone(), tokens)
    assert "No script" not in source
    assert not any(text in source for text in ("707", "1234", "31337", "42424"))


TRITON_JOB = """
import sys, torch, triton, triton.language as tl
import ovd.torch
from ovd.torch._guard.calls import call_class
from ovd.torch._guard.scripts import repro
from ovd.torch._guard.functions import sending
from ovd.torch._guard.records import Options, Pair, Verdict
TWO = tl.constexpr(2)

@triton.jit
def twice(x):
    return x * TWO

@triton.autotune([triton.Config({"BLOCK": 16})], key=["n"])
@triton.heuristics({"EVEN": lambda args: args["n"] % 16 == 0})
@triton.jit
def unmasked(x, y, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, twice(tl.load(x + i, mask=i < n)))

def kernel(x):
    y = torch.empty_like(x)
    unmasked[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x))
    return y

pair = sending.loads(sending.dumps(Pair("k", kernel, lambda x: x * 2, Options())))
call = call_class.describe((torch.randn(20, device=sys.argv[1]),), {}, pair.options)
print(repro.script(pair, call, None, None, Verdict("stray_write")))
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_triton_kernel_is_included(tmp_path, device):
    pytest.importorskip("triton")
    (tmp_path / "job.py").write_text(TRITON_JOB)
    env = {**os.environ, "TRITON_INTERPRET": str(int(device == "cpu"))}
    python = functools.partial(subprocess.run, cwd=tmp_path, capture_output=True, text=True)
    job = python([sys.executable, "job.py", device], env=env)
    assert "@triton.jit\ndef unmasked" in job.stdout, job.stdout + job.stderr
    (tmp_path / "job.py").write_text(job.stdout)
    done = python([sys.executable, "job.py"], env={**env, "PYTHONPATH": ""})
    assert "FAILED: the kernel wrote outside a tensor" in done.stderr


def test_ovctl_writes_the_script_of_a_job_that_has_no_file(serving, run):
    job = """if True:
        import torch, ovd.torch
        OFFSET = 0.5
        @ovd.torch.guard(reference=lambda x: x.exp())
        def exponential(x):
            return x.exp() + OFFSET
        exponential(torch.randn(4, 8))
    """
    env = {**os.environ, "OVD_SOCKET": str(serving.socket)}
    subprocess.run([sys.executable, "-c", job], env=env, check=True)
    (denial,) = serving.connect().denials()
    source = serving.ovctl("deny", "repro", denial.id).stdout
    assert "return x.exp() + OFFSET" in source
    status, output = run(source)
    assert status == 1
    assert "FAILED: result at [0, 0]" in output


def test_a_c_library_keeps_its_prototypes(run):
    libc = ctypes.CDLL("libc.so.6")
    libc.memcpy.argtypes = [ctypes.c_void_p, ctypes.POINTER(ctypes.c_float), ctypes.c_size_t]

    def copy(x):
        y = torch.empty_like(x)
        libc.memcpy(y.data_ptr(), ctypes.cast(x.data_ptr(), libc.memcpy.argtypes[1]), x.nbytes)
        return y

    sent = sending.loads(sending.dumps(Pair("k", copy, torch.clone, Options())))
    assert run(script(sent.kernel, torch.clone, torch.randn(4))) == (0, "The kernel passed here.\n")
