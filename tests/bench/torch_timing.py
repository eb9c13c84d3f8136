"""What the benchmarks of the PyTorch shim share."""

import contextlib
import io
import os
import statistics
import time

import torch
import transformers

import ovd.torch
from harness import built_with_cuda
from harness.daemon import Daemon

GPU = torch.cuda.is_available() and built_with_cuda()
DEVICE = "cuda" if GPU else "cpu"
# Triton's kernels need a GPU, or its interpreter.
TRITON = GPU or os.environ.get("TRITON_INTERPRET") == "1"
sync = torch.cuda.synchronize if GPU else lambda: None


@contextlib.contextmanager
def serving(**settings):
    """A daemon that this process uses."""
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if GPU else 'the CPU'}")
    transformers.logging.set_verbosity_error()
    daemon = Daemon("cuda" if GPU else "host", **settings).start()
    try:
        ovd.torch.connect(daemon.socket)
        yield daemon
    finally:
        with contextlib.redirect_stdout(io.StringIO()):
            daemon.close()


def medians(work, switches, rounds, calls=1, to_the_end=True):
    """The median seconds a call after each of the switches, which take turns."""
    times = [[] for _ in switches]
    for _ in range(rounds + 1):
        for switch, seconds in zip(switches, times, strict=True):
            switch()
            work()
            sync()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            if to_the_end:
                sync()
            seconds.append((time.perf_counter() - start) / calls)
    return [statistics.median(seconds[1:]) for seconds in times]


def trainer(model, ids, **options):
    """A training step. The options are AdamW's."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **options)

    def step():
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
