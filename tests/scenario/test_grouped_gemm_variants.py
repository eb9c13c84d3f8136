"""However the number of tokens changes, grouped_gemm.portable is compiled only a few times."""

import itertools

import pytest

from harness import both_backends, wait_until
from harness.grouped_gemm import PORTABLE, TOKENS, BlankGemm
from harness.retarget import retargeted

MAX_VARIANTS = 6
MOST_TOKENS = 65536
NEAR_POWERS = {(1 << bits) + step for bits in range(1, 17) for step in (-1, 0, 1)}
SWEEP = sorted({*NEAR_POWERS, 11, 100, 777, 3001, 12345, 50001} - {MOST_TOKENS + 1})


@pytest.fixture
def shared_options(backend, tmp_path):
    """
    Without a GPU, the shipped planner is installed as a host override's. `explain` then names its
    variants, and nothing compiles or runs its kernel.
    """
    if backend == "cuda":
        return {}
    return {"args": ["--overrides", retargeted(PORTABLE, tmp_path, "host", "90, 132, 227 << 10")]}


@pytest.fixture
def variant(shared_daemon):
    client = shared_daemon.connect()

    def variant(**keys):
        text = " ".join(f"{key}={value}" for key, value in keys.items())

        def planned():
            first = client.explain(text, "grouped_gemm").candidates[0]
            assert first.state not in ("unsupported", "denied"), f"{text}: {first.detail}"
            return first.variant

        return wait_until(planned, "the planner")

    return variant


@both_backends
@pytest.mark.parametrize("form", ["m", "k", "n", "masked"])
@pytest.mark.parametrize(("a", "b"), list(itertools.product(("row", "column"), repeat=2)))
def test_token_sweep_plans_a_handful(variant, form, a, b):
    keys = {"form": form, "m": 2048, "n": 4096, "k": 2048, "a_layout": a, "b_layout": b}
    variants = {variant(**keys | {TOKENS[form]: tokens}) for tokens in SWEEP}
    assert len(variants) <= MAX_VARIANTS


@both_backends
def test_sizes_matter_only_through_the_tile(variant):
    sizes = itertools.product((1, 8, 256), (4096, 7168, 9000), (64, 1000, 7168))
    assert len({variant(m=65536, groups=groups, n=n, k=k) for groups, n, k in sizes}) == 1


@both_backends
@pytest.mark.parametrize(
    "keys", ["dtype=f32", "m=0", "n=0", "form=k groups=0", *(f"{key}={2**31}" for key in "mnk")]
)
def test_declined_shapes_have_no_variant(shared_daemon, keys):
    client = shared_daemon.connect()

    def first():
        return client.explain(keys, "grouped_gemm").candidates[0]

    wait_until(lambda: first().state != "pending", "the planner")
    assert (first().state, first().variant) == ("unsupported", "")


@pytest.mark.gpu
def test_token_sweep_compiles_a_handful(client):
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
        call.serve("portable")
    assert 0 < client.counters()["compiles"] <= MAX_VARIANTS
