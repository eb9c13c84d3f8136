"""enable() and disable(), which replace aten's kernels with the shim's, and restore them."""

from ovd.torch import _native


def enable() -> None:
    """
    Offers each call of aten::_fused_rms_norm, its backward op, aten::_grouped_mm and
    aten::_scaled_grouped_mm to ovd, and leaves to PyTorch those that it declines. No other thread
    may be running those ops meanwhile.
    """
    if native := _native.load():
        native.set_hooks(True)


def disable() -> None:
    """Undoes enable(). Patched modules and ovd.torch's own functions go on using ovd."""
    if native := _native.loaded():
        native.set_hooks(False)
