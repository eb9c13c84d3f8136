"""ovd for PyTorch. Importing this starts no CUDA and no thread, and compiles nothing."""

from ovd.torch._experts.switch import register_experts
from ovd.torch._grouped_gemm import grouped_gemm
from ovd.torch._guard.guard import guard
from ovd.torch._guard.records import GuardError
from ovd.torch._hooks import disable, enable
from ovd.torch._patch import PatchReport, patch, unpatch
from ovd.torch._prenorm_gemm import prenorm_gemm
from ovd.torch._report.report import Report
from ovd.torch._report.summary import report
from ovd.torch._rms_norm import rms_norm
from ovd.torch._session import choices, connect, fingerprint, freeze, stats, warm

__all__ = [
    "GuardError",
    "PatchReport",
    "Report",
    "choices",
    "connect",
    "disable",
    "enable",
    "fingerprint",
    "freeze",
    "grouped_gemm",
    "guard",
    "patch",
    "prenorm_gemm",
    "register_experts",
    "report",
    "rms_norm",
    "stats",
    "unpatch",
    "warm",
]
