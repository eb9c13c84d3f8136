"""What is asked of the compiled forms of a shipped override."""

MAX_VARIANTS = 6
MOST_TOKENS = 65536
NEAR_POWERS = {(1 << bits) + step for bits in range(1, 17) for step in (-1, 0, 1)}
SWEEP = sorted({*NEAR_POWERS, 11, 100, 777, 3001, 12345, 50001} - {MOST_TOKENS + 1})


def assert_no_local_memory(ovctl, override, arch, *keys, declines=None):
    """`declines` is the dtype of the sample shapes that it does not take."""
    report = ovctl.json("override", "check", override, "--arch", arch, *keys)
    for shape in report["shapes"]:
        declined = declines and shape["shape"].get("dtype") == declines
        assert shape["result"] == ("unsupported" if declined else "compiled")
    assert report["ok"]
    assert report["kernels"]
    for kernel in report["kernels"]:
        assert kernel["registers"] > 0
        assert (kernel["stack_bytes"], kernel["spill_bytes"]) == (0, 0), kernel["shape"]
    return report
