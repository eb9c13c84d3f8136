"""What `python -m ovd.torch` turns on, in the script's process and in those that it spawns."""

import atexit
import json
import multiprocessing
import sys
from typing import Any

import ovd.torch
from ovd.torch._autopatch import patch_new_models


def _print_stats() -> None:
    stats = ovd.torch.stats()
    # A data loader's workers make no calls, so they print nothing.
    if multiprocessing.parent_process() is None or any(any(op.values()) for op in stats.values()):
        sys.stderr.write(f"ovd: stats: {json.dumps(stats)}\n")


class Startup:
    def __init__(self, print_stats: bool) -> None:
        self._print_stats = print_stats

    def start(self) -> None:
        ovd.torch.enable()
        patch_new_models()
        if self._print_stats:
            atexit.register(_print_stats)
        # multiprocessing pickles this dictionary for each process that it spawns.
        multiprocessing.current_process()._config["ovd"] = self  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.start()
