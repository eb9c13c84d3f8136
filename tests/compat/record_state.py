"""Fills v1_state, with release 0.1.0's build as OVD_BUILD: see README.md."""

import json
import shutil
from pathlib import Path

from compat import history
from harness import wait_until
from harness.daemon import Daemon

V1_STATE = Path(__file__).parent / "v1_state"


def listing(daemon):
    """What the five databases hold, as ovctl shows it."""
    return {
        "denials": daemon.ovctl.json("deny", "list"),
        "faults": daemon.ovctl.json("fault", "list"),
        "events": daemon.ovctl.json("events"),
        "shapes": daemon.ovctl("shapes").stdout,
    }


def record():
    daemon = Daemon(**history.SETTINGS)
    try:
        history.live_through(history.start(daemon))
        # Enough for the denials' database to have branch pages.
        client = daemon.connect()
        for n in range(1000, 1012):
            client.deny("rms_norm.host", f"n={n}", note="a long note " * 80)
        wait_until(lambda: sum(bool(d.expires) for d in client.denials()) == 1, "a ban to run out")
        listed = listing(daemon.restart())
        daemon.stop()
        # The cache is disposable, and holds code for one machine.
        shutil.copytree(daemon.state, V1_STATE / "state", ignore=shutil.ignore_patterns("cache"))
        (V1_STATE / "listing.json").write_text(json.dumps(listed, indent=1) + "\n")
    finally:
        daemon.close()


if __name__ == "__main__":
    record()
