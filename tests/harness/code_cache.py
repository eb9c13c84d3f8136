"""Passes compiled planners and kernels from one test's daemon to the next, to save compiles."""

import os
import shutil

# An entry's name is a hash of all that went into the code, so an override that a test has edited is
# still compiled. An entry that is being written has a suffix.
ENTRIES = "?" * 32


class CodeCache:
    """Copies of the entries in daemons' caches. Several processes may share `folder`."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def copy_from(self, daemon):
        for entry in daemon.state.glob(f"cache/{ENTRIES}"):
            if not (kept := self.folder / entry.name).exists():
                os.replace(shutil.copy(entry, f"{kept}.{os.getpid()}"), kept)

    def copy_to(self, daemon):
        """Call it before the daemon starts."""
        cache = daemon.state / "cache"
        daemon.state.mkdir(0o700)
        cache.mkdir(0o700)
        for entry in self.folder.glob(ENTRIES):
            shutil.copy(entry, cache)
