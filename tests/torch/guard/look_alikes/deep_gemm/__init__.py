"""Has DeepGEMM's names and layouts, on the CPU, for the tests of its adapter."""

from deep_gemm._C import *  # noqa: F403
