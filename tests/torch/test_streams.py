"""A new lease makes no call wait for the job's other streams."""

import threading

import pytest
import torch
import torch.nn.functional as F

import ovd.torch
from harness import wait_until
from harness.shim import assert_near, counts, exact_norm

pytestmark = pytest.mark.gpu
# Two seconds or more.
SLEEP_CYCLES = 4_000_000_000


def proven_but_not_loaded(daemon, n):
    """An input whose call has only its code to load. PyTorch has loaded its own kernels."""
    x = torch.randn(8, n, device="cuda")
    F.rms_norm(x, (n,), eps=1e-6)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    keys = ["m=8", f"n={n}", "dtype=f32", "weight=none"]
    daemon.connect().call(warm={"shape": {"op": "rms_norm", "keys": keys}, "wait": True})
    ovd.torch.enable()
    return x


@pytest.mark.parametrize(("n", "priority"), [(1112, 0), (1120, -1), (1128, None)])
def test_the_call_is_declined_while_another_stream_is_busy(serving, n, priority):
    x = proven_but_not_loaded(serving, n)
    own = torch.cuda.Stream()
    other = torch.cuda.default_stream() if priority is None else torch.cuda.Stream(0, priority)
    with torch.cuda.stream(own):
        torch.empty_like(x)
        with torch.cuda.stream(other):
            torch.cuda._sleep(SLEEP_CYCLES)
        results = [F.rms_norm(x, (n,), eps=1e-6) for _ in range(3)]
        own.synchronize()
    assert not other.query()
    assert counts() == {"stock": 3, "pending": 3}

    other.synchronize()
    wait_until(lambda: results.append(F.rms_norm(x, (n,), eps=1e-6)) or "leased" in counts(), "it")
    for result in (results[0], results[-1]):
        assert_near(result, exact_norm(x))


def test_its_own_stream_may_be_busy(serving):
    x = proven_but_not_loaded(serving, 1136)
    torch.cuda._sleep(SLEEP_CYCLES // 10)
    F.rms_norm(x, (1136,), eps=1e-6)
    assert counts() == {"leased": 1}


def test_another_threads_capture_is_not_spoilt(serving):
    x = proven_but_not_loaded(serving, 1144)
    graph, y = torch.cuda.CUDAGraph(), x + 1
    thread = threading.Thread(target=F.rms_norm, args=(x, (1144,), None, 1e-6))
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y.copy_(x)
        thread.start()
        thread.join()
    graph.replay()
    assert torch.equal(y, x)
    assert counts() == {"leased": 1}
