"""Adds padding to a call that has none, for a kernel that should skip it."""

from dataclasses import replace

import torch

from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.data.values import Values

_LABEL_DTYPES = (torch.int32, torch.int64)


def _padding_value(call: Call, index: int, live: torch.Tensor) -> int | None:
    """What marks padding in this tensor, if it is a mask that hides nothing or a loss's labels."""
    is_named_mask = "mask" in call.names[index].lower()
    if live.dtype == torch.bool or (is_named_mask and live.dtype in _LABEL_DTYPES):
        if (live == 1).all():
            return 0
        # Other tensors of False may be flags that the kernel sets.
        return 1 if is_named_mask and live.dtype == torch.bool and not live.any() else None
    ignored = dict(zip(call.names, call.leaves, strict=True)).get("ignore_index")
    integers = [i for i, each in call.tensors.items() if each.dtype in _LABEL_DTYPES]
    return ignored if type(ignored) is int and integers == [index] else None


def padded(call: Call, values: Values) -> Values | None:
    """Padding is put at the end of each row, since some kernels allow it nowhere else."""
    changed = {}
    for index, copy in values.copies.items():
        if copy.sizes and copy.sizes[-1] > 1:
            value = _padding_value(call, index, copy.tensor())
            if value is not None:
                changed[index] = replace(copy, data=bytearray(copy.data))
                changed[index].tensor()[..., 2 * copy.sizes[-1] // 3 :] = value
    # Lengths or a count of tokens beside a mask may have to agree with it.
    has_lengths = any(call.leaves[index].holds_indices for index in values.copies.keys() - changed)
    if not changed or has_lengths or call.linked:
        return None
    return Values(values.copies | changed)
