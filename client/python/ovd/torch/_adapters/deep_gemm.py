"""Guards DeepGEMM's grouped GEMMs and its prenorm GEMM, which are functions of its extension."""

import functools
import re
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ovd.torch._adapters import deep_gemm_references as references
from ovd.torch._adapters import patching
from ovd.torch._adapters.deep_gemm_references import BLOCK, Operand
from ovd.torch._guard.guard import guard_library
from ovd.torch._guard.records import Function

# Tensor cores keep fewer bits of a sum than f32 has, and TF32 has fewer of each term.
_TOLERANCE = 2**-8
# Options that do not change the answer.
_FREE_OPTIONS = {"compiled_dims", "disable_ue8m0_cast", "ensure_zero_padding"}
# `ks` is the list of group sizes of the call that this thread is making. A worker or a compiled
# graph has none, and reads the sizes from the GPU.
_job = threading.local()


def _run(extension: ModuleType, name: str, *args: Any, **kwargs: Any) -> None:
    getattr(extension, name)(*args, **kwargs)


class _Kernel(functools.partial[Any]):
    """Stands for a function of the extension, which cannot be sent to a worker."""

    def __reduce__(self) -> Any:
        return functools.partial, (self.func, *self.args)


def _kernel(extension: ModuleType, name: str) -> Function:
    kernel = _Kernel(_run, extension, name)
    vars(kernel)["__ovd_direct__"] = getattr(extension, name)
    return kernel


def _has_reference(a: Operand, b: Operand, options: dict[str, Any], recipe: object) -> bool:
    """There is none for FP4, packed scales, other sizes of block, or the psum layout."""
    for name, value in options.items():
        if value and name not in _FREE_OPTIONS and (name, value) != ("recipe", recipe):
            return False
    return isinstance(a, Tensor) or (
        a[0].dtype is b[0].dtype is torch.float8_e4m3fn and a[1].dtype is b[1].dtype is torch.float
    )


def _m_grouped(extension: ModuleType, name: str, guard: Function) -> Function:
    plain = getattr(extension, name)
    guarded = guard(
        _kernel(extension, name),
        references.m_grouped_nt if "_nt_" in name else references.m_grouped_nn,
        tokens={"a": 0, "d": 0, "grouped_layout": 0},
        make_valid=references.make_valid_m_grouped,
        clear_unspecified=references.clear_padding,
    )

    def choose(a: Operand, b: Operand, d: Tensor, layout: Tensor, /, **options: Any) -> Any:
        is_known = not layout.numel() % BLOCK and _has_reference(a, b, options, (1, BLOCK, BLOCK))
        return guarded if is_known else plain

    return choose


def _masked(extension: ModuleType, name: str, guard: Function) -> Function:
    plain = getattr(extension, name)
    guarded = guard(
        _kernel(extension, name),
        references.masked,
        tokens={"a": 1, "d": 1},
        make_valid=references.make_valid_masked,
        clear_unspecified=references.clear_past_masks,
    )

    def choose(a: Operand, b: Operand, *_: Any, **options: Any) -> Any:
        return guarded if _has_reference(a, b, options, (1, BLOCK, BLOCK)) else plain

    return choose


class _KGrouped:
    """
    A GEMM that is grouped along K, as its guard sees it. K is counted in blocks, so that every
    token count is valid. The host's list of the groups' sizes is no argument, since it changes on
    every call and would make each a new class.
    """

    def __init__(self, extension: ModuleType, name: str) -> None:
        self.extension, self.name, self.is_flat = extension, name, "_nt_" in name

    def in_blocks(self, operand: Operand, rows: int) -> Operand:
        if isinstance(operand, Tensor):
            return operand.view(-1, BLOCK, rows)
        values, scales = operand
        return values.view(-1, BLOCK, rows), scales.mT if self.is_flat else scales

    def _as_given(self, operand: Operand) -> Operand:
        if isinstance(operand, Tensor):
            return operand.flatten(0, 1)
        values, scales = operand
        return (values.flatten(), scales.mT) if self.is_flat else (values.flatten(0, 1), scales)

    def __call__(
        self, a: Operand, b: Operand, d: Tensor, ks_tensor: Tensor, c: Tensor, **options: Any
    ) -> None:
        ks = getattr(_job, "ks", None) or ks_tensor.tolist()
        kernel = getattr(self.extension, self.name)
        kernel(self._as_given(a), self._as_given(b), d, ks, ks_tensor, c, **options)


def _k_grouped(extension: ModuleType, name: str, guard: Function) -> Function:
    plain, kernel = getattr(extension, name), _KGrouped(extension, name)
    guarded = guard(
        kernel,
        references.k_grouped_nt if kernel.is_flat else references.k_grouped_tn,
        tokens={"a": 0, "b": 0},
        make_valid=references.make_valid_k_grouped,
    )

    def call(
        a: Operand, b: Operand, d: Tensor, ks: Any, sizes: Tensor, /, c: Any = None, **options: Any
    ) -> None:
        is_known = c is not None and d.dtype is torch.float and d.numel() and ks and any(ks)
        if not (
            is_known
            and _has_reference(a, b, options, (1, 1, BLOCK))
            and not any(k % BLOCK for k in ks)
        ):
            plain(a, b, d, ks, sizes, c, **options)
            return
        _, m, n = d.shape
        _job.ks = ks
        try:
            guarded(kernel.in_blocks(a, m), kernel.in_blocks(b, n), d, sizes, c, **options)
        finally:
            _job.ks = None

    return lambda *_, **_options: call


def _prenorm(extension: ModuleType, name: str, guard: Function) -> Function:
    plain = getattr(extension, name)
    guarded = guard(
        _kernel(extension, name),
        references.prenorm,
        tokens={"a": 0, "d": -2, "sqr_sum": -1},
        clear_unspecified=references.add_up_splits,
    )

    return lambda *_, **options: guarded if options.keys() <= {"num_splits"} else plain


# How to make each function's chooser, and a pattern for the names of its required parameters.
_Kind = tuple[Callable[[ModuleType, str, Function], Function], str]
_M_GROUPED: _Kind = _m_grouped, "a b d (grouped_layout|m_indices)"
_MASKED: _Kind = _masked, "a b d masked_m expected_m"
_K_GROUPED: _Kind = _k_grouped, "a b d (ks|ks_cpu) (ks_tensor|grouped_layout)"
_FUNCTIONS = {
    "m_grouped_bf16_gemm_nt_contiguous": _M_GROUPED,
    "m_grouped_bf16_gemm_nn_contiguous": _M_GROUPED,
    "m_grouped_fp8_gemm_nt_contiguous": _M_GROUPED,
    "m_grouped_fp8_gemm_nn_contiguous": _M_GROUPED,
    "m_grouped_bf16_gemm_nt_masked": _MASKED,
    "m_grouped_fp8_gemm_nt_masked": _MASKED,
    "k_grouped_bf16_gemm_tn_contiguous": _K_GROUPED,
    "k_grouped_fp8_gemm_tn_contiguous": _K_GROUPED,
    "k_grouped_fp8_gemm_nt_contiguous": _K_GROUPED,
    "tf32_hc_prenorm_gemm": (_prenorm, "a b d sqr_sum"),
}


@functools.cache
def _entry_point(extension: ModuleType, name: str) -> Function:
    plain, (make_chooser, pattern) = getattr(extension, name), _FUNCTIONS[name]
    # pybind11 gives a signature only as text. Releases differ in the order of the options.
    names, count = re.findall(r"(\w+): ", plain.__doc__.partition("\n")[0]), len(pattern.split())
    if not re.fullmatch(pattern, " ".join(names[:count])):
        raise TypeError(f"{name} takes ({', '.join(names)})")
    guard = functools.partial(guard_library, name=f"deep_gemm.{name}", tolerance=_TOLERANCE)
    router, switch = patching.Router(make_chooser(extension, name, guard)), patching.switch
    has_alignment = make_chooser is _m_grouped
    get_alignment = extension.get_mk_alignment_for_contiguous_layout if has_alignment else None

    @functools.wraps(plain)
    def entry(*args: Any, **kwargs: Any) -> Any:
        # A worker has the default alignment, whatever the job has set.
        if not switch.is_on or (get_alignment and get_alignment() != BLOCK):
            return plain(*args, **kwargs)
        if len(args) != count:
            given = dict(zip(names, args, strict=False), **kwargs)
            if len(given) < len(args) + len(kwargs) or not given.keys() >= {*names[:count]}:
                return plain(*args, **kwargs)  # for its error
            args, kwargs = tuple([given.pop(name) for name in names[:count]]), given
        if router.is_compiling():
            return router.choose(*args, **kwargs)(*args, **kwargs)
        return router.last_guard.call_if_known(args, kwargs, router.route)

    return entry


def _patch(package: ModuleType, undo: ExitStack) -> None:
    extension = package._C
    # Which functions there are depends on the release, and on the CUDA that it was built with.
    names = [name for name in _FUNCTIONS if hasattr(extension, name)]
    changes = {getattr(extension, name): _entry_point(extension, name) for name in names}
    patching.rebind(changes, undo, spared=extension)


MODULES = {"deep_gemm": _patch, "vllm.third_party.deep_gemm": _patch}
