"""How the RMSNorm overrides partition a row, as far as that shows without a GPU."""

import pytest

from harness import built_with_cuda

pytestmark = pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")

FORWARD, BACKWARD = "rms_norm.cuda", "rms_norm_backward.cuda"


def defines(ovctl, override, arch, keys):
    """Those of a variant that compiles, and uses no local memory."""
    report = ovctl.json("override", "check", override, "--arch", arch, *keys.split())
    (shape,) = report["shapes"]
    assert shape["result"] == "compiled"
    assert {(each["stack_bytes"], each["spill_bytes"]) for each in report["kernels"]} == {(0, 0)}
    return {name: int(value) for name, value in (each.split("=") for each in shape["defines"])}


@pytest.mark.parametrize("override", [FORWARD, BACKWARD])
@pytest.mark.parametrize("keys", ["n=65536", "n=50257", "n=262144", "n=262144 dtype=f32"])
def test_wide_rows_are_read_once_where_there_are_clusters(ovctl, override, keys):
    hopper, ampere = (defines(ovctl, override, arch, keys) for arch in ("sm_90", "sm_80"))
    assert (hopper["CLUSTER"], hopper["TWO_PASSES"]) == (1, 0)
    assert (ampere["CLUSTER"], ampere["TWO_PASSES"]) == (0, 1)


@pytest.mark.parametrize("override", [FORWARD, BACKWARD])
def test_a_threads_code_does_not_grow_with_a_huge_row(ovctl, override):
    wide, huge = (defines(ovctl, override, "sm_90", f"m=1 n={1 << bits}") for bits in (20, 28))
    assert {name for name in wide if wide[name] != huge[name]} == {"N", "SEGMENTS"}


@pytest.mark.parametrize("n", [24, 4096, 16384, 100000])
def test_a_row_is_partitioned_alike_wherever_it_lies(ovctl, n):
    plain = defines(ovctl, FORWARD, "sm_90", f"m=1 n={n}")
    moved = defines(ovctl, FORWARD, "sm_90", f"m=999 n={n} align=2 layout=sliced")
    changed = {name for name in plain if plain[name] != moved[name]}
    assert changed == {"STRIDED", "MISALIGNED"}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize(
    ("override", "keys"),
    [
        (FORWARD, "n=100000 align=2 layout=sliced weight=f32 bias=f32 round_before_weight=yes"),
        (FORWARD, "n=600001 bias=f32 out_dtype=f32 residual=yes"),
        (FORWARD, "n=122872 layout=sliced weight=f32 bias=f32 round_before_weight=yes"),
        (BACKWARD, "n=27 dresidual=yes"),
        (BACKWARD, "n=4099"),
        (BACKWARD, "n=16384 dresidual=yes weight_offset=yes"),
        (BACKWARD, "n=20000 align=2 layout=sliced weight=f32 dresidual=yes"),
        (BACKWARD, "n=262144 align=4 dy_dtype=f32"),
        (BACKWARD, "n=25182 dtype=f16 weight_offset=yes"),
        (BACKWARD, "n=49143 weight_offset=yes align=4 dresidual=yes"),
        (BACKWARD, "n=100001 dweight=none dbias=f32"),
        (BACKWARD, "n=16384 dx=no dy_dtype=f32 dbias=bf16"),
    ],
)
def test_the_most_crowded_variants_use_no_local_memory(ovctl, arch, override, keys):
    assert defines(ovctl, override, arch, keys)["THREAD_PACKS"] >= 1
