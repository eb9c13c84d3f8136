"""The tiles that grouped_gemm.portable picks on GPUs with less shared memory, run on this one."""

import pytest

from harness.grouped_gemm import PORTABLE, GroupedGemm
from harness.retarget import retargeted

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shared_kib", [99, 163])
def test_forms_are_right(start_daemon, tmp_path, shared_kib):
    # So few multiprocessors that even these sizes get the large tiles, several to a block.
    folder = retargeted(PORTABLE, tmp_path, "cuda", f"80, 1, {shared_kib} << 10")
    daemon = start_daemon(args=["--overrides", folder], use=[folder.name], allow_slower=True)
    client = daemon.connect()
    sizes = {"m": 700, "n": 900, "k": 333}
    calls = [
        GroupedGemm(client, form="m", layouts=("row", "column", "row"), **sizes),
        GroupedGemm(client, form="k", accumulate=True, **sizes),
        GroupedGemm(client, form="masked", layouts=("column", "row", "row"), **sizes),
    ]
    for call in calls:
        call.send()
    for call in calls:
        client.call(run=call.message(wait=True))
    for call in calls:
        assert call.run(wait=True).served_by == folder.name
