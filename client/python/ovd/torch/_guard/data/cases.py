"""Chooses the calls that a trial runs, so that they stand for a whole class."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from ovd.torch._guard.calls.call_class import Call, round_up, text_of
from ovd.torch._guard.calls.layout import DIVISOR, Layout, overlaps
from ovd.torch._guard.data import distribution
from ovd.torch._guard.data.distribution import Distribution
from ovd.torch._guard.data.edits import Edit
from ovd.torch._guard.data.fenced_memory import bytes_held
from ovd.torch._guard.data.values import Values
from ovd.torch._guard.records import Options

Round = Literal[
    "generated",
    "small",
    "large",
    "signed",
    "padded",
    "repeated",
    "reordered",
    "nonzero",
    "non-finite",
    "live",
]
Axes = tuple[int, ...]

# A call with larger inputs gets only the counts that each need other code, or are the extremes.
_LARGE_BYTES = 256 << 20
_SIZE_NAME = re.compile(r"len|num|count|size|stride|rows|tokens|blocks|offset|start|^[a-z]$|^n_")


@dataclass(frozen=True)
class Case:
    call: Call = field(repr=False)
    values: Values = field(repr=False)
    options: Options = field(repr=False)
    # For each tensor that is generated, by leaf index. The others have live values.
    distributions: dict[int, Distribution] = field(repr=False)
    leaves: tuple[Any, ...] = field(repr=False)  # with a Layout in place of each tensor
    axes: Axes
    round: Round = "generated"
    # The inputs rest on a guess of ovd's, and may be invalid. A failure then denies nothing.
    is_doubtful: bool = False
    has_other_scalars: bool = False
    seed: int = 0  # of the generated values
    edits: tuple[Edit, ...] = field(default=(), repr=False)
    # If set, each element of the incoming gradients.
    incoming: float | None = None
    # Tells the cases of one round apart.
    remark: str = ""
    # The job may never pass such values, so a kernel that raises an exception for them is right.
    may_be_refused: bool = False
    # What the functions hold at its start, if not what they held in the job.
    state: Literal["", "after a call", "zeroed"] = ""

    @property
    def tensors(self) -> dict[int, Layout]:
        return {index: leaf for index, leaf in enumerate(self.leaves) if isinstance(leaf, Layout)}

    @property
    def tokens(self) -> int:
        return math.prod(self.axes) if self.axes else self.call.tokens

    @property
    def is_own_size(self) -> bool:
        return self.axes == self.call.token_dims.axes

    @property
    def is_live(self) -> bool:
        return self.round == "live"

    @property
    def is_edge(self) -> bool:
        return self.round not in ("generated", "live") or self.state == "zeroed"

    @property
    def text(self) -> str:
        data = f"{self.round} {'rows' if self.round in ('small', 'large') else 'values'}"
        remark = f" ({self.remark})" if self.remark else ""
        return f"{text_of(self.call.names, self.leaves)}, with {data}{remark}"

    @property
    def bytes(self) -> int:
        """About how much of the device's memory the inputs take."""
        groups: dict[int, int] = {}
        for tensor in self.tensors.values():
            if tensor.device == self.call.device:
                held = bytes_held(tensor.sizes, tensor.strides, tensor.dtype, tensor.device)
                end = abs(tensor.shared_offset) + held
                groups[tensor.shares_with] = max(groups.get(tensor.shares_with, 0), end)
        return sum(groups.values())

    def row_factors(self, index: int) -> tuple[float, ...]:
        """What the first rows of every four are multiplied by, in a generated tensor."""
        main = self.call.token_dims.main
        values = self.distributions[index]
        tensor = self.leaves[index]
        if tensor.dtype.itemsize == 1 or overlaps(tensor.sizes, tensor.strides):
            return ()
        # A norm's eps matters only in small rows, and they must be small in its residual too.
        if self.round == "small" and tensor.sizes == self.leaves[main].sizes:
            reaches_zero = values.low < 0.1 * values.high and values.high > 0.1 * values.low
            sizes = (1e-3, 1e-5) if reaches_zero else ()
            return tuple(min(size / values.scale, 1.0) for size in sizes)
        # An exponential overflows in large rows, unless the row's maximum is subtracted first.
        if self.round == "large" and index == main and values.low < -1 < 1 < values.high:
            return (min(48 / values.scale, 64.0),) if values.scale < 24 else ()
        return ()


def _other_axes(own: Axes, is_large: bool) -> list[Axes]:
    """The other sizes to try: the extremes of the class, each combination of sizes that Triton
    compiles apart, and remainders that leave a last tile nearly full, nearly empty and between.
    Those are multiples of each width that a kernel may choose its vectors by: 1, 2, 4 and 8."""
    top = round_up(math.prod(own))
    outer = [(size, round_up(size), max(round_up(size) // 2 + 1, 2)) for size in own[:-1]]
    candidates: list[Axes] = []
    remainders: list[Axes] = []
    for others in dict.fromkeys(itertools.product(*outer)):
        rest = math.prod(others)
        least, most = max(top // 2 // rest + 1, 2), top // rest
        multiple, third = most // DIVISOR * DIVISOR, (most - least) // 3
        members = range(least, most + 1)
        candidates += [(*others, n) for n in (most, least, multiple, most - 1) if n in members]
        if others == own[:-1] and not is_large:
            between = (
                most - 1,
                multiple - DIVISOR,
                (least + third) | 1,
                (most - third) // 4 * 4 + 2,
                least // 8 * 8 + 4,
                (least + third) // 16 * 16 + 8,
            )
            remainders = [(*others, size) for size in between if size in members]

    def specialisation(axes: Axes) -> tuple[bool, ...]:
        return tuple(size % DIVISOR == 0 for size in (*axes, math.prod(axes)))

    chosen = [max(candidates, key=math.prod), min(candidates, key=math.prod)]
    chosen += [max(candidates, key=lambda axes: axes[axis]) for axis in range(len(own))]
    for axes in candidates:
        if specialisation(axes) not in map(specialisation, (own, *chosen)):
            chosen.append(axes)
    return [axes for axes in dict.fromkeys((*chosen, *remainders)) if axes != own]


def _resized_leaves(call: Call, axes: Axes) -> tuple[Any, ...]:
    leaves, dims = call.leaves, call.token_dims
    for index, tensor in call.tensors.items():
        if links := dims.links.get(index):
            leaves[index] = tensor.resized(dims.sizes(index, tensor, axes), links)
    for index, (factor, followed) in call.linked.items():
        leaves[index] = factor * math.prod(axes[axis] for axis in followed)
    return tuple(leaves)


def _has_size_argument(call: Call, resized: Sequence[Any]) -> bool:
    """Whether a number among the arguments may have to change with the tokens."""
    changed = {call.tokens}
    fixed: set[int] = set()
    for index, old in call.tensors.items():
        new = resized[index]
        for before, after in zip(
            (*old.sizes, *old.strides, math.prod(old.sizes)),
            (*new.sizes, *new.strides, math.prod(new.sizes)),
            strict=True,
        ):
            (fixed if before == after else changed).add(before)
    for name, leaf in zip(call.names, call.leaves, strict=True):
        for number in leaf if isinstance(leaf, torch.Size) else [leaf]:
            if type(number) is not int or number < 1:
                continue
            is_named = _SIZE_NAME.search(name.lower()) and not name.lower().startswith("block")
            if number in changed or (is_named and number not in fixed):
                return True
    return bool(call.linked)


def _has_guessed_layout(call: Call, index: int, tensor: Layout) -> bool:
    links = call.token_dims.links.get(index, {})
    first = call.leaves[tensor.shares_with]
    if tensor.shares_with != index:
        # Views stay as far apart as they were, which is sure to be right only within one token.
        token_strides = [tensor.strides[dim] * tensor.dtype.itemsize for dim in links]
        if links != call.token_dims.links.get(tensor.shares_with, {}):
            return True
        if tensor.strides != first.strides or abs(tensor.shared_offset) >= min(
            token_strides, default=math.inf
        ):
            return bool(links)
    if not links:
        return False
    # Columns of scales, one element for each token, are padded by rules of the kernel's own.
    is_column = len(tensor.sizes) > len(links) and any(tensor.strides[dim] == 1 for dim in links)
    return (
        tensor.is_padded(links)
        or overlaps(tensor.sizes, tensor.strides)
        or (is_column and index != call.token_dims.main and tensor.sizes[-1] > 1)
    )


def _resized(own: Case, axes: Axes) -> Case:
    call, dims = own.call, own.call.token_dims
    leaves = _resized_leaves(call, axes)
    is_doubtful = _has_size_argument(call, leaves)
    is_doubtful |= any(axes[axis] != dims.axes[axis] for axis in dims.doubtful_axes)
    for index, tensor in call.tensors.items():
        is_doubtful |= _has_guessed_layout(call, index, tensor)
        if own.options.make_valid is None and tensor.same_as not in own.distributions:
            # Indices may refer to tokens. Live rows stay valid when repeated, but not when cut.
            is_cut = leaves[index].sizes[-1:] != tensor.sizes[-1:]
            is_doubtful |= tensor.holds_indices or is_cut
    return replace(own, leaves=leaves, axes=axes, is_doubtful=is_doubtful)


def _other_values(value: float) -> tuple[float, ...]:
    """Three values of the same sign. The ints are one of each kind that Triton compiles apart."""
    if isinstance(value, float):
        return value / 2, value / 32, value * 2 if abs(value) > 1 or abs(value) < 0.5 else value / 3
    sign, size = -1 if value < 0 else 1, abs(value)
    other = size - 1 if size > 2 and (size - 1) % DIVISOR else size + 2
    return sign, sign * max(size // DIVISOR * DIVISOR, DIVISOR), sign * other


def _with_other_scalars(own: Case) -> Iterator[Case]:
    varying = sorted(own.call.varying)
    tried = {tuple(own.leaves[index] for index in varying)}
    for values in zip(*(_other_values(own.leaves[index]) for index in varying), strict=True):
        if values not in tried:
            tried.add(values)
            changed = dict(zip(varying, values, strict=True))
            leaves = tuple(changed.get(index, leaf) for index, leaf in enumerate(own.leaves))
            yield replace(own, leaves=leaves, is_doubtful=True, has_other_scalars=True)


def cases(call: Call, values: Values, options: Options) -> Iterator[Case]:
    """The call's own sizes first, and doubtful cases last, since one may end the worker."""
    distributions = {}
    for index, copy in values.copies.items():
        tensor, is_main = call.leaves[index], index == call.token_dims.main
        if learnt := distribution.learn(call.names[index], tensor, copy.tensor(), is_main):
            distributions[index] = learnt
    own = Case(call, values, options, distributions, tuple(call.leaves), call.token_dims.axes)
    yield own
    for edge in replace(own, round="small"), replace(own, round="large"):
        if any(map(edge.row_factors, distributions)):
            yield edge
    if values.is_whole and (distributions or options.make_valid):
        yield replace(own, round="live")
    if own.axes and not call.has_exact_axes:
        others = [_resized(own, axes) for axes in _other_axes(own.axes, own.bytes > _LARGE_BYTES)]
        yield from sorted(others, key=lambda case: case.is_doubtful)
    yield from _with_other_scalars(own)
    # A first call may be a warm-up on ones. But a reference may trap on a negative probability.
    main = call.token_dims.main
    if main in distributions and (signed := distributions[main].with_both_signs()):
        both = distributions | {main: signed}
        yield replace(own, round="signed", distributions=both, may_be_refused=True)
