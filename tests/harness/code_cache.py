"""Passes compiled planners and kernels from one test's daemon to the next, to save compiles."""


class CodeCache:
    """
    Copies of the files in daemons' `cache` folders. A file's name is a hash of all that went into
    the code, so an override that a test has edited is still compiled.
    """

    def __init__(self):
        self.files = {}

    def copy_from(self, daemon):
        # A file that is still being written has a suffix.
        for path in daemon.state.glob("cache/" + "?" * 32):
            self.files[path.name] = path.read_bytes()

    def copy_to(self, daemon):
        """Call it before the daemon starts."""
        folder = daemon.state / "cache"
        daemon.state.mkdir(0o700)
        folder.mkdir(0o700)
        for name, data in self.files.items():
            (folder / name).write_bytes(data)
