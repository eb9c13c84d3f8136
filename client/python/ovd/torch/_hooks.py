"""enable() and disable(), which hook aten's kernels and guard other libraries', and undo that."""

from ovd.torch import _adapters, _native


def enable() -> None:
    """
    Offers each call of aten::_fused_rms_norm, its backward op, aten::_grouped_mm and
    aten::_scaled_grouped_mm to ovd, and leaves to PyTorch those that it declines. Also guards the
    kernels of Liger-Kernel, quack, DeepGEMM and torch._native. No other thread may be running any
    of those meanwhile.
    """
    if native := _native.load():
        # torch._native's routers keep the kernel beneath them, which must not be a hook.
        _adapters.enable()
        native.set_hooks(True)


def disable() -> None:
    """Undoes enable(). Patched modules, guard() and ovd.torch's own functions go on using ovd."""
    if native := _native.loaded():
        native.set_hooks(False)
        _adapters.disable()
