"""Moves one norm module to ovd and back."""

import torch
from torch import nn

from ovd.torch import _norm_class as classes
from ovd.torch._norms import candidates
from ovd.torch._norms.refusal import OTHER_DIMENSIONS
from ovd.torch._norms.verdicts import verdicts_of


def _examine(module: nn.Module, stock: type) -> str | None:
    """Returns what switch() does."""
    is_rms = candidates.is_named_rms(stock)
    if not classes.can_derive_from(stock):
        reason = "its class does not allow ovd's subclass"
    elif candidates.takes_more_inputs(stock):
        reason = "it takes a gate or another second input"
    elif not classes.runs_its_class(module):
        reason = classes.REPLACED
    else:
        reason, has_squares = verdicts_of(stock).first(module)
        is_rms |= has_squares
        if reason == OTHER_DIMENSIONS and stock is nn.RMSNorm:
            reason = "it normalises several dimensions, which only the hook of enable() serves"
    return reason if is_rms else None


def is_norm(module: nn.Module) -> bool:
    """Whether it goes by the name. It runs none of the module's code."""
    stock = classes.stock_class(module)
    return candidates.is_named_rms(stock) and candidates.is_candidate(module, stock)


def switch(module: nn.Module) -> str | None:
    """
    Returns None if the module is no RMS norm, an empty string if it now uses ovd, and otherwise the
    reason that it does not. It does not need the shim.
    """
    stock, earlier = classes.stock_class(module), classes.reason_left(module)
    if earlier is not None and stock is type(module):
        # Another library has derived a class from ovd's, and would lose its changes.
        return earlier
    if isinstance(module, torch.jit.ScriptModule) or not candidates.is_candidate(module, stock):
        return earlier
    reason = _examine(module, stock)
    if reason is None:
        return earlier
    if classes.can_derive_from(stock):
        classes.change_class(module, classes.derived_class(stock, reason))
    return reason


def switch_back(module: nn.Module) -> bool:
    """Gives the module its own class, and returns whether it had been patched."""
    stock, reason = classes.stock_class(module), classes.reason_left(module)
    if stock is type(module):
        return False
    classes.change_class(module, stock)
    return not reason
