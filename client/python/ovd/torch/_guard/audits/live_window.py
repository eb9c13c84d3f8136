"""Screens some of a call's tokens, where the reference has no memory for all of them."""

import math
import random
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from ovd.torch._guard.audits.live_call import CERTAINTY, LiveCall
from ovd.torch._guard.calls.call_class import Call

_LEAST_LENGTH = 4


def _longest_axis(call: Call) -> int | None:
    """Of the axes that can be cut. One that is flattened behind another cannot."""
    dims = call.token_dims
    inner = {axis for links in dims.links.values() for run in links.values() for axis in run[1:]}
    return max(set(range(len(dims.axes))) - inner, key=dims.axes.__getitem__, default=None)


def _may_locate_tokens(leaf: object, size: int) -> bool:
    """An index or a count could lead the reference outside a window, and fault."""
    if isinstance(leaf, Tensor):
        return not (leaf.is_floating_point() or leaf.is_complex() or leaf.dtype == torch.bool)
    return type(leaf) is int and leaf >= size


def _cut(whole: Tensor, like: Tensor, size: int, start: int, length: int) -> Tensor | None:
    """The part of a result for `size` tokens that `like` stands for. None if there is no such."""
    dims = [
        dim for dim in range(whole.dim()) if whole.shape[dim : dim + 1] != like.shape[dim : dim + 1]
    ]
    if len(dims) != 1 or whole.dim() != like.dim():
        return None
    factor, rest = divmod(whole.shape[dims[0]], size)
    if rest or like.shape[dims[0]] != factor * length:
        return None
    return whole.narrow(dims[0], start * factor, length * factor)


class LiveWindow:
    """
    A random range of tokens. A result is compared only if it has a part for each token, and the
    reference gives the same for a smaller range inside this one. Even so, an error is only a
    suspicion, since a token's result may depend on tokens outside both.
    """

    def __init__(self, whole: LiveCall, call: Call, axis: int, start: int, length: int) -> None:
        self._whole, self._call, self._axis = whole, call, axis
        self._start, self._length = start, length
        self._part = self._narrow(whole, start, length)

    @classmethod
    def within(
        cls, whole: LiveCall, call: Call, spare_bytes: int, chance: random.Random
    ) -> Self | None:
        """None if no window is safe, or none fits."""
        axis = _longest_axis(call)
        if axis is None or whole.may_change_state:
            return None
        size, leaves = call.token_dims.axes[axis], whole.original_leaves()
        if call.linked or any(_may_locate_tokens(leaf, size) for leaf in leaves):
            return None
        # The reference may make a wider copy of each weight.
        uncut = (leaf for i, leaf in enumerate(leaves) if not cls._dims(call, axis, i))
        spare_bytes -= 2 * sum(leaf.nbytes for leaf in uncut if isinstance(leaf, Tensor))
        length = min(size * spare_bytes // (2 * whole.memory_needed() + 1), size // 2)
        if length < _LEAST_LENGTH:
            return None
        # The tokens at the ends are as likely to be in it as any.
        start = min(max(chance.randint(1 - length, size - 1), 0), size - length)
        return cls(whole, call, axis, start, length)

    @staticmethod
    def _dims(call: Call, axis: int, leaf: int) -> Mapping[int, int]:
        """The leaf's dimensions that follow the axis, each with its size for one token of that."""
        dims = call.token_dims
        runs = dims.links.get(leaf, {}).items()
        return {
            dim: math.prod(dims.axes[i] for i in run[1:]) for dim, run in runs if run[0] == axis
        }

    def _narrow(self, live: LiveCall, start: int, length: int) -> LiveCall:
        parts: dict[int, Any] = {}
        leaves = live.original_leaves()
        for index, leaf in enumerate(leaves):
            part = leaf.detach() if isinstance(leaf, Tensor) else leaf
            for dim, factor in self._dims(self._call, self._axis, index).items():
                part = part.narrow(dim, start * factor, length * factor)
            parts.setdefault(id(leaf), part)
        return live.with_leaves([parts[id(leaf)] for leaf in leaves])

    def save_inputs(self) -> None:
        self._part.save_inputs()

    def compare_results(self, result: object) -> Tensor:
        """As LiveCall's, but with no doubts."""
        size, length = self._call.token_dims.axes[self._axis], self._length
        inner_start = length // 3
        inner_length = length - inner_start - 1
        inner = self._narrow(self._part, inner_start, inner_length).reference_outputs()
        columns = zip(
            self._whole.outputs(result), self._part.reference_outputs(), inner, strict=True
        )
        errors = []
        for output, expected, again in columns:
            got = _cut(output, expected, size, self._start, length)
            overlap = _cut(expected, again, length, inner_start, inner_length)
            if got is not None and overlap is not None:
                error, doubt = self._part.errors([got, again], [expected, overlap])
                errors.append(error.where((doubt < 1) & (error > CERTAINTY * doubt), 0))
        found = torch.stack(errors)
        return torch.stack([found, torch.zeros_like(found)])
