"""What an operator sees of a real model's job, and warming another node for it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from harness import PATIENCE_S, both_backends
from harness.metrics import metrics

TRAIN_LLAMA = Path(__file__).with_name("scripts") / "train_llama.py"


def train(daemon, device):
    """The shim's own counts."""
    done = subprocess.run(
        [sys.executable, "-m", "ovd.torch", "--stats", TRAIN_LLAMA, device],
        env={**os.environ, "OVD_SOCKET": str(daemon.socket)},
        capture_output=True,
        text=True,
        timeout=10 * PATIENCE_S,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stderr.partition("ovd: stats: ")[2].splitlines()[0])


@both_backends
def test_a_job_is_counted_and_its_shapes_warm_another_node(start_daemon, shared_options, device):
    options = shared_options | {"first_call": "reference"}
    cold = start_daemon(**options)
    counted = train(cold, device)["rms_norm"]
    rows = [row for row in cold.ovctl.json("top")["shapes"] if row["op"] == "rms_norm"]
    assert sum(row["leased"] for row in rows) == counted["leased"]
    assert sum(row["declined"] for row in rows) == counted["stock"] > 0
    assert metrics(cold)['ovd_calls_total{op="rms_norm",route="declined"}'] == counted["stock"]

    # A backward call is made only once its forward one is served.
    cold.change(first_call="wait")
    train(cold, device)
    warm = start_daemon(**options)
    cold.ovctl("export", warm.folder / "node.txt")
    warm.ovctl("warm", "node.txt")
    counted = train(warm.restart(), device)["rms_norm"]
    assert counted["leased"] > counted["stock"] == 0
    counters = warm.connect().counters()
    assert (counters["compiles"], counters["trials"]) == (0, 0)
