"""How the RMSNorm overrides cut rows on other GPUs, run on this one."""

import pytest

from harness.retarget import retargeted
from harness.rms_norm import RmsNorm
from harness.rms_norm_backward import Backward

pytestmark = pytest.mark.gpu

# No clusters, and the shared memory of an A100 or of a consumer card.
TARGETS = ["80, 108, 163 << 10", "89, 24, 99 << 10"]
CALLS = {
    "rms_norm.cuda": lambda client, sizes: RmsNorm(client, sizes, "bf16", residual=True),
    "rms_norm_backward.cuda": lambda client, sizes: Backward(
        client, sizes, "bf16", dresidual="same"
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CALLS)
def test_rows_are_right_without_clusters(start_daemon, tmp_path, name, target):
    folder = retargeted(name, tmp_path, "cuda", target)
    daemon = start_daemon(args=["--overrides", folder], use=[folder.name], allow_slower=True)
    client = daemon.connect()
    for sizes in (700, 27), (60, 4099), (5, 32768), (3, 100001):
        assert CALLS[name](client, sizes).run(wait=True).served_by == folder.name
