"""Fits a call's indices and offsets to another number of tokens. Each rule is only a guess."""

import math
from collections.abc import Mapping, Sequence

import torch

# Grouped products often want offsets that are multiples of a tile.
_LEAST_ALIGNMENT, _MOST_ALIGNMENT = 8, 256


def _scaled_offsets(offsets: torch.Tensor, old: int, new: int) -> torch.Tensor:
    inner = offsets[offsets < old].tolist()
    unit = math.gcd(*inner, _MOST_ALIGNMENT)
    unit = unit if unit >= _LEAST_ALIGNMENT else 1
    return torch.where(offsets == old, new, offsets * new // old // unit * unit)


def _distinct(indices: torch.Tensor, size: int) -> torch.Tensor | None:
    """`size` indices with no repeats, as a scatter needs, if these have none."""
    if indices.min() < 0 or (indices.sort().values.diff() == 0).any():
        return None
    top = int(indices.max())
    if top == len(indices) - 1:
        added = torch.arange(len(indices), max(size, len(indices)))
        return torch.cat([indices[indices < size], added])
    if size <= len(indices):
        return indices[:size]
    if top < size - 1:
        return None
    unused = torch.arange(size)
    return torch.cat([indices, unused[~torch.isin(unused, indices)]])[:size]


def fitted(live: torch.Tensor, sizes: Sequence[int], counts: Mapping[int, int]) -> torch.Tensor:
    """Values for a tensor of `sizes`, which may still need stretching to those.

    `counts` maps each number of tokens in the live call, as of a sequence or of the whole batch,
    to the new one.
    """
    if live.dtype not in (torch.int16, torch.int32, torch.int64) or not live.numel():
        return live
    values = live.long()
    top = int(values.max())
    bound = min((count for count in counts if count >= top), default=None)
    if values.dim() == 1 and len(values) not in (1, sizes[0]):
        if (distinct := _distinct(values, sizes[0])) is not None:
            return distinct.to(live.dtype)
    elif values.dim() == 1 and values.min() >= 0:
        is_sorted = bool((values.diff() >= 0).all())
        if is_sorted and top in counts:
            return _scaled_offsets(values, top, counts[top]).to(live.dtype)
        if (total := int(values.sum())) in counts:
            ends = _scaled_offsets(values.cumsum(0), total, counts[total])
            return ends.diff(prepend=ends.new_zeros(1)).to(live.dtype)
        if is_sorted and bound and 2 * top > bound:
            return _scaled_offsets(values, bound, counts[bound]).to(live.dtype)
    if bound is None or counts[bound] > top:
        return live
    # These may be lengths or rows. Negative values, such as a label of -100, have other meanings.
    within = values.clamp(max=counts[bound]) if top == bound else values % counts[bound]
    return torch.where(values < 0, values, within).to(live.dtype)
