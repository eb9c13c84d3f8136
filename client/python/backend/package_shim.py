"""`package_shim.py FOLDER` compiles the shim into the package ovd in FOLDER. It never fails."""

import sys

import user_python

_COMPILE = """
import sys
sys.path.insert(0, sys.argv[1])
from ovd.torch import _build
_build.compile_into_package()
"""

if __name__ == "__main__":
    done = user_python.run_with_torch(_COMPILE, sys.argv[1])
    if not done or done.returncode:
        why = done.stderr[-3000:] if done else "there is no PyTorch here"
        print(f"ovd: the shim will be compiled at its first use, and not now: {why}")
