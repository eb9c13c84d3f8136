"""Has quack's modules, names and calls among them, on the CPU, for the tests of patching."""

from quack.cross_entropy import cross_entropy
from quack.rmsnorm import rmsnorm
from quack.softmax import softmax

__all__ = ["cross_entropy", "rmsnorm", "softmax"]
