"""Sizes that only a GPU gets through in a test's time."""

import numpy as np
import pytest

from harness.rms_norm import exact
from harness.tensor import TOLERANCE, assert_close, from_bits, to_bits
from harness.wire import verdict

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("weight", ["bf16", "none"])
def test_one_huge_row_under_the_default_policy(shared_daemon, weight):
    keys = ("m=1", "n=268435456", "dtype=bf16", f"weight={weight}")
    for flags, expected in (([], ("reference", "pending")), (["--wait"], ("rms_norm.cuda", None))):
        result = shared_daemon.ovctl.json("run", "rms_norm", *keys, "--check", *flags)
        assert result["check"]["ok"]
        assert (result["served_by"], result["reason"]) == expected
    assert not shared_daemon.connect().denials()


def test_rows_past_two_to_the_31_elements(shared_daemon):
    m, n, edge = 4194305, 512, 1024
    client = shared_daemon.connect()
    x, y = client.device_buffer(m * n * 2), client.device_buffer(m * n * 2)
    tensors = [
        {"name": name, "buffer": buffer.id, "dtype": "DTYPE_F16", "sizes": (m, n)}
        for name, buffer in (("x", x), ("y", y))
    ]
    # A 32-bit index wraps at 2^31 bytes, in the middle, or at 2^31 elements, in the last row.
    random = np.random.default_rng(1)
    blocks = {
        row * n * 2: to_bits(random.standard_normal((edge, n)), "f16")
        for row in (0, (m - edge) // 2, m - edge)
    }
    for offset, bits in blocks.items():
        x.memory.write(bits, offset)

    for flag, expected in (("wait", ("rms_norm.cuda", "")), ("reference", ("reference", "policy"))):
        for offset, bits in blocks.items():
            y.memory.write(np.zeros_like(bits), offset)
        outcome = client.call(run={"op": "rms_norm", "tensors": tensors, flag: True})
        assert verdict(outcome) == expected
        for offset, bits in blocks.items():
            got = y.memory.read(bits.nbytes, offset).view(np.uint16).reshape(bits.shape)
            want, _ = exact(from_bits(bits, "f16"))
            assert_close(from_bits(got, "f16"), want, TOLERANCE["f16"], f"y from byte {offset}")
