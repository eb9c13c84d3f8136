"""Another process that keeps the GPU busy."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from harness.grouped_gemm import BlankGemm


@contextlib.contextmanager
def busy_gpu(start_daemon):
    """Meanwhile a daemon of its own makes one large product after another."""
    rival, done = start_daemon(use="reference").connect(), threading.Event()
    product = BlankGemm(rival, form="batched", groups=4, m=4096, n=4096, k=2048).message()

    def keep_busy():
        calls = 0
        while not done.is_set():
            rival.call(run=product)
            calls += 1
        return calls

    # The first call may have to wait for its executor to start.
    rival.call(run=product)
    with ThreadPoolExecutor() as threads:
        load = threads.submit(keep_busy)
        try:
            yield
        finally:
            done.set()
        print(f"beside {load.result()} large products in another process")
