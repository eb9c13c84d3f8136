"""ovd for Python: the daemon, ovctl and libovd, with the PyTorch shim in `ovd.torch`."""

from pathlib import Path

__version__ = Path(__file__).with_name("version.txt").read_text()
