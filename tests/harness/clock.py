"""A daemon's clock, which a test can step without touching the machine's."""

import struct

from harness import BUILD


class Clock:
    """Make it before the daemon starts. It lasts through restarts, and is ovctl's clock too."""

    def __init__(self, daemon):
        self.path = daemon.folder / "clock"
        self.wall_s = self.elapsed_s = 0
        self.path.write_bytes(bytes(16))
        daemon.env["OVD_TEST_CLOCK"] = str(self.path)
        daemon.env["LD_PRELOAD"] = str(BUILD / "tests/libstepped_clock.so")

    def step(self, seconds):
        """Sets the date forward or back, as NTP or an administrator does."""
        self.wall_s += seconds
        with open(self.path, "r+b") as file:
            file.write(struct.pack("qq", self.wall_s, self.elapsed_s))

    def pass_time(self, seconds):
        """Lets time go by, as in a suspend: the date and the uptime both advance."""
        self.elapsed_s += seconds
        self.step(seconds)
