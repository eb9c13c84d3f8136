"""What prenorm_gemm.cuda declines and compiles, as far as that shows without a GPU."""

import pytest

from harness import built_with_cuda, wait_until
from harness.prenorm_gemm import OP, SHIPPED
from harness.retarget import retargeted
from harness.variants import MAX_VARIANTS, SWEEP, assert_no_local_memory

needs_nvrtc = pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")


@pytest.fixture(scope="module")
def shared_options(tmp_path_factory):
    """The planner as a host override's, so that `explain` names variants and nothing compiles."""
    folder = retargeted(SHIPPED, tmp_path_factory.mktemp("overrides"), "host", "90, 132, 227 << 10")
    return {"args": ["--overrides", folder]}


@pytest.fixture
def planned(shared_daemon):
    client = shared_daemon.connect()

    def answer(keys):
        (candidate,) = [each for each in client.explain(keys, OP).candidates if each.name == "copy"]
        return candidate.state != "pending" and candidate

    return lambda keys: wait_until(lambda: answer(keys), "the planner")


@pytest.mark.parametrize("keys", ["k=7168", "k=28672", "n=128 k=1000"])
def test_token_sweep_plans_a_handful(planned, keys):
    variants = {planned(f"m={m} {keys}").variant for m in SWEEP}
    assert all(variants)
    assert len(variants) <= MAX_VARIANTS


@pytest.mark.parametrize(
    "keys", ["m=0", "n=0", "k=0", "n=129", "k=7172", "align=8", "layout=strided"]
)
def test_what_it_declines(planned, keys):
    assert planned(keys).state == "unsupported"


@pytest.mark.parametrize("keys", ["m=1 n=1 k=8", "n=128", "layout=sliced", "m=100000 k=28672"])
def test_what_it_takes(planned, keys):
    assert planned(keys).variant


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_no_local_memory_on_any_architecture(ovctl, arch):
    assert_no_local_memory(ovctl, SHIPPED, arch, "m=4096")
    # The widest tile is shortest of registers.
    assert_no_local_memory(ovctl, SHIPPED, arch, "m=4096", "n=128")


@needs_nvrtc
@pytest.mark.parametrize("n", range(1, 128, 8))
def test_no_local_memory_at_any_width(ovctl, n):
    assert_no_local_memory(ovctl, SHIPPED, "sm_90", f"n={n}")
