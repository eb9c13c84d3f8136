"""The tiles that grouped_gemm.portable picks on GPUs with less shared memory, run on this one."""

import pytest

from harness.grouped_gemm import PORTABLE, GroupedGemm
from harness.retarget import retargeted

pytestmark = pytest.mark.gpu

ROW, COLUMN = "row", "column"
FORMS = {
    "bf16": [
        {"form": "m", "layouts": (ROW, COLUMN, ROW)},
        {"form": "k", "accumulate": True},
        {"form": "masked", "layouts": (COLUMN, ROW, ROW)},
    ],
    "e4m3": [
        {"form": "m", "layouts": (COLUMN, ROW, ROW)},
        {"form": "m", "layouts": (ROW, COLUMN, ROW), "scaling": "row"},
        {"form": "k", "accumulate": True, "scaling": "row"},
        {"form": "k", "layouts": (COLUMN, COLUMN, ROW), "groups": [128, 128, 333]},
        {"form": "masked", "layouts": (ROW, COLUMN, ROW)},
    ],
}


# The tiles of e4m3 are the same on every GPU.
@pytest.mark.parametrize(("dtype", "shared_kib"), [("bf16", 99), ("bf16", 163), ("e4m3", 99)])
def test_forms_are_right(start_daemon, tmp_path, dtype, shared_kib):
    # So few multiprocessors that even these sizes get the large tiles, several to a block.
    folder = retargeted(PORTABLE, tmp_path, "cuda", f"80, 1, {shared_kib} << 10")
    daemon = start_daemon(args=["--overrides", folder], use=[folder.name], allow_slower=True)
    client = daemon.connect()
    calls = [GroupedGemm(client, m=700, n=900, k=333, dtype=dtype, **form) for form in FORMS[dtype]]
    for call in calls:
        call.send()
    for call in calls:
        client.call(run=call.message(wait=True))
    for call in calls:
        assert call.run(wait=True).served_by == folder.name
