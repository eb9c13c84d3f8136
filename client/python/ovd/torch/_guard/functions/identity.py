"""The hash under which a guard's proofs and denials are kept."""

import hashlib
import sys

from ovd.torch._guard.functions import origin
from ovd.torch._guard.functions.dependencies import Dependencies
from ovd.torch._guard.records import Pair

# Raise this when trials check more, so that older proofs are not trusted.
_TRIAL_VERSION = 3
# A library's kernels change with these, though the user's code may never name them.
_COMPILERS = ("torch", "triton", "cutlass")


def identity(pair: Pair) -> str:
    """Is the same in every process that has the same code, options and packages."""
    code = Dependencies((pair.kernel, pair.reference, pair.options)).digest
    parts = (_TRIAL_VERSION, sys.version_info[:2], *map(origin.release, _COMPILERS), code)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
