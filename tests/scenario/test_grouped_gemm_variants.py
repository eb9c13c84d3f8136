"""
What grouped_gemm's shipped planners decline, and that however the number of tokens changes, their
kernels are compiled only a few times.
"""

import itertools

import pytest

from harness import hopper, wait_until
from harness.grouped_gemm import GPU_MARKS, OVERRIDES, TOKENS, BlankGemm, override_of
from harness.retarget import retargeted
from harness.variants import MAX_VARIANTS, MOST_TOKENS, SWEEP


def planners(*kernels):
    on_host = [("host", kernel) for kernel in kernels]
    on_gpu = [pytest.param("cuda", kernel, marks=GPU_MARKS[kernel]) for kernel in kernels]
    return pytest.mark.parametrize(("backend", "kernel"), on_host + on_gpu)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    parent = tmp_path_factory.mktemp("overrides")
    for kernel in GPU_MARKS:
        retargeted(override_of(kernel), parent, "host", "90, 132, 227 << 10", kernel)
    return parent


@pytest.fixture
def shared_options(backend, copies):
    """
    Without a GPU, the shipped planners are installed as host overrides'. `explain` then names their
    variants, and nothing compiles or runs their kernels.
    """
    return {"args": ["--overrides", copies]} if backend == "host" else {}


@pytest.fixture
def candidate(shared_daemon, kernel):
    """What `explain` says of the kernel for some keys, once its planner has answered."""
    client = shared_daemon.connect()

    def planned(keys):
        candidates = client.explain(keys, "grouped_gemm").candidates
        (found,) = [candidate for candidate in candidates if candidate.name.endswith(kernel)]
        return found.state != "pending" and found

    return lambda keys: wait_until(lambda: planned(keys), "the planner")


@pytest.fixture
def variant(candidate):
    def variant(**keys):
        text = " ".join(f"{key}={value}" for key, value in keys.items())
        found = candidate(text)
        assert found.variant, f"{text}: {found.detail}"
        return found.variant

    return variant


def assert_a_handful(variant, form, **keys):
    keys = {"form": form, "m": 2048, "n": 4096, "k": 2048, **keys}
    assert len({variant(**keys | {TOKENS[form]: tokens}) for tokens in SWEEP}) <= MAX_VARIANTS


def assert_declined(found, why):
    assert (found.state, found.variant) == ("unsupported", "")
    assert why in found.detail


@planners("portable", "hopper")
@pytest.mark.parametrize("form", TOKENS)
@pytest.mark.parametrize(("a", "b"), list(itertools.product(("row", "column"), repeat=2)))
def test_token_sweep_plans_a_handful(candidate, variant, kernel, form, a, b):
    if (kernel, form) == ("hopper", "k") and (a, b) != ("column", "row"):
        assert_declined(candidate(f"form=k a_layout={a} b_layout={b}"), hopper.DIVIDED_LINES)
        return
    assert_a_handful(variant, form, a_layout=a, b_layout=b)


@planners("portable", "hopper")
@pytest.mark.parametrize(
    ("form", "scaling"),
    [pair for pair in itertools.product(TOKENS, ("row", "block")) if pair != ("n", "block")],
)
def test_fp8_token_sweep_plans_a_handful(variant, form, scaling):
    assert_a_handful(variant, form, dtype="e4m3", scaling=scaling, b_layout="column")


@planners("portable", "hopper")
@pytest.mark.parametrize("form", TOKENS)
@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ("b_layout=row", hopper.NOT_ALONG_K),
        ("a_layout=column b_layout=row", hopper.NOT_ALONG_K),
        ("a_layout=column b_layout=column", hopper.NOT_ALONG_K),
        ("a_layout=strided b_layout=column", hopper.UNALIGNED),
        ("align=8 b_layout=column", hopper.UNALIGNED),
    ],
)
def test_other_fp8_layouts_are_left_to_portable(candidate, kernel, form, keys, why):
    found = candidate(f"dtype=e4m3 form={form} {keys}")
    if kernel == "hopper":
        assert_declined(found, why)
    else:
        assert found.variant, found.detail


@planners("portable", "hopper")
@pytest.mark.parametrize("keys", [{}, {"dtype": "e4m3", "b_layout": "column"}], ids=["bf16", "fp8"])
def test_sizes_matter_only_through_the_tile(variant, keys):
    sizes = itertools.product((1, 8, 256), (4096, 7168, 9000), (128, 1000, 7168))
    assert len({variant(m=65536, groups=groups, n=n, k=k, **keys) for groups, n, k in sizes}) == 1


@planners("hopper")
def test_only_large_calls_launch_a_second_kernel(variant):
    small, medium, large = (variant(m=m, n=4096, k=2048) for m in (1, 1024, 32768))
    assert small == medium != large


@planners("portable")
@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ("dtype=f32", "not bf16, f16 or e4m3"),
        *((keys, "out is empty") for keys in ("m=0", "n=0", "form=k groups=0")),
        *((f"{key}={2**31}", "2^31") for key in "mnk"),
    ],
)
def test_what_portable_declines(candidate, keys, why):
    assert_declined(candidate(keys), why)


@planners("hopper")
@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ("dtype=f32", hopper.WRONG_DTYPE),
        *((f"{key}=0", hopper.EMPTY) for key in ("groups", "m", "n", "k")),
        *((keys, hopper.UNALIGNED) for keys in ("align=8", "a_layout=strided", "b_layout=strided")),
        *((f"{key}={2**30}", hopper.TOO_LARGE) for key in "mnk"),
        # Each size is within the limit, but not the count of tiles, and then a stride.
        (f"m={2**24} n={2**23} k=8", hopper.TOO_LARGE),
        (f"m=8 n={2**18} k={2**18}", hopper.TOO_LARGE),
    ],
)
def test_what_hopper_declines(candidate, keys, why):
    assert_declined(candidate(keys), why)


@planners("hopper")
@pytest.mark.parametrize(
    "keys", ["out_align=2", "out_layout=strided", "m=1 n=1 k=1", "groups=4096", f"m={2**30 - 1}"]
)
def test_what_hopper_takes(candidate, keys):
    found = candidate(keys)
    assert found.variant, found.detail


@pytest.mark.parametrize("kernel", OVERRIDES)
def test_token_sweep_compiles_a_handful(start_daemon, kernel):
    client = start_daemon(use=override_of(kernel)).connect()
    call = BlankGemm(
        client, groups=8, m=MOST_TOKENS, n=4096, k=256, layouts=("row", "column", "row")
    )

    def sweep():
        for m in SWEEP:
            call.a.sizes, call.out.sizes = (m, 256), (m, 4096)
            call.bounds.store([m * (g + 1) // 8 for g in range(8)])
            yield

    # The first pass waits for nothing, so that the compiles overlap.
    for _ in sweep():
        client.call(run=call.message())
    for _ in sweep():
        call.serve(kernel)
    assert 0 < client.counters()["compiles"] <= MAX_VARIANTS
