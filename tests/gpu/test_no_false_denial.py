"""The shipped overrides pass their trials on 500 random shapes, whoever else uses the GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.grouped_gemm import BlankGemm
from harness.sweep import gemm_families, rms_norm_families, sweep

pytestmark = pytest.mark.gpu

TIMEOUT_S = 240


@pytest.fixture(scope="module")
def families():
    return gemm_families(each=30) + rms_norm_families(20, each=16, most=8192)


def test_alone(daemon, families, capsys):
    with capsys.disabled():
        sweep([daemon], families, TIMEOUT_S)


def test_on_a_busy_gpu(start_daemon, families, capsys):
    rival, done = start_daemon(use="reference").connect(), threading.Event()
    product = BlankGemm(rival, form="batched", groups=4, m=4096, n=4096, k=2048).message()

    def keep_busy():
        calls = 0
        while not done.is_set():
            rival.call(run=product)
            calls += 1
        return calls

    # Each wait for a shared GPU costs a time slice, so several daemons wait side by side.
    daemons = [start_daemon() for _ in range(8)]
    with ThreadPoolExecutor() as threads, capsys.disabled():
        load = threads.submit(keep_busy)
        try:
            sweep(daemons, families, TIMEOUT_S)
        finally:
            done.set()
        print(f"beside {load.result()} large products in another process")
