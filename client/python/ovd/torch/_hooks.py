"""enable() and disable(), which hook aten's kernels and guard other libraries', and undo that."""

from ovd import _connection, _core
from ovd.torch import _adapters, _late_start, _native


def hook_kernels(native: _native.Native) -> None:
    # torch._native's routers keep the kernel beneath them, which must not be a hook.
    _adapters.enable()
    native.set_hooks(True)


def enable() -> None:
    """
    Offers each call of aten::_fused_rms_norm, its backward op, aten::_grouped_mm and
    aten::_scaled_grouped_mm to ovd, and leaves to PyTorch those that it declines. Also guards the
    kernels of Liger-Kernel, quack, DeepGEMM and torch._native. No other thread may be running any
    of those meanwhile. Starts the user's daemon if none answers, unless a socket was named.
    """
    if native := _native.load():
        if problem := _connection.ensure_daemon():
            native.shim.ovd_torch_never_warn_of_no_daemon()
            _core.warn(f"ovd serves nothing for now: {problem}")
        hook_kernels(native)


def disable() -> None:
    """Undoes enable(). Patched modules, guard() and ovd.torch's own functions go on using ovd."""
    _late_start.cancel()
    if native := _native.loaded():
        native.set_hooks(False)
        _adapters.disable()
