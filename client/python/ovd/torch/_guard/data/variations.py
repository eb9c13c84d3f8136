"""
Cases with values that the call lacks, and that a later call of its class may have: padding,
repeated indices, a table's rows in another order, and an accumulator that is not zero.

What is valid is learnt from how the reference uses each argument. Trying a value to find out would
not do: on a GPU an invalid index ends the worker, and on the CPU a negative one wraps around.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from ovd.torch._guard.data import edits
from ovd.torch._guard.data.cases import Case
from ovd.torch._guard.data.edits import Edit
from ovd.torch._guard.data.values import as_bits

INDEX_DTYPES = (torch.int32, torch.int64)

_INDEX_NAME = re.compile(r"(?<![a-z])(idx|index|indices|ids|labels?|targets?)(?![a-z])")
_DISTINCT_NAME = re.compile(r"perm|order|inv|sort|unique|top_?k|expert|slot")
_ACCUMULATOR_NAME = re.compile(r"(?<![a-z])(out|output|result|dst|acc|accum)(?![a-z])")
_MARKER_NAME = re.compile(r"ignore|pad")


@dataclass
class Use:
    """What the reference does with an integer or boolean argument, or what follows from it."""

    is_read: bool = False
    is_index: bool = False
    # It is an index of a scatter that overwrites, whose result for repeats is unspecified.
    must_be_distinct: bool = False
    # It is added up, sorted or searched, as counts and offsets are.
    is_structured: bool = False
    is_sign_tested: bool = False
    # The values that an op is told to ignore, and those that it is compared with.
    ignored: set[int] = field(default_factory=set)
    compared: set[int] = field(default_factory=set)


def _mask_padding(own: Case, leaf: int) -> int | None:
    """What marks padding in this tensor, if it is a mask that hides nothing."""
    live, is_named = own.values.copies[leaf].tensor(), "mask" in own.call.names[leaf].lower()
    is_mask = live.dtype == torch.bool or (is_named and live.dtype in INDEX_DTYPES)
    if not is_mask or not live.dim() or live.shape[-1] < 2 or not live.numel():
        return None
    if (live == 1).all():
        return 0
    # Other tensors of False may be flags that the kernel sets.
    return 1 if is_named and live.dtype == torch.bool and not live.any() else None


def _padded_masks(own: Case, integers: Collection[int]) -> Iterator[Case]:
    values = {leaf: _mask_padding(own, leaf) for leaf in integers}
    # Lengths or a count of tokens beside a mask may have to agree with it.
    if values and None not in values.values() and not own.call.linked:
        pads = (Edit(edits.pad_rows, leaf, (value or 0,)) for leaf, value in values.items())
        yield replace(own, round="padded", edits=tuple(pads))


def _reordered_tables(own: Case) -> Iterator[Case]:
    """A table with a row for each token, as of rotary angles, is the same in all other cases."""
    call, rotations = own.call, []
    for leaf in sorted(own.values.copies.keys() - own.distributions.keys()):
        tensor, dim = call.leaves[leaf], max(call.token_dims.links.get(leaf, ()), default=-1)
        is_float = tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1
        # A square one may be a causal mask, which a kernel need not read.
        has_rows = dim >= 0 and tensor.sizes[dim] != tensor.sizes[-1]
        if is_float and has_rows and "mask" not in call.names[leaf].lower():
            rotations.append(Edit(edits.rotate_rows, leaf, (dim,)))
    if rotations:
        names = " and ".join(call.names[each.leaf] for each in rotations)
        yield replace(own, round="reordered", edits=tuple(rotations), remark=f"in {names}")


def _index_cases(own: Case, leaf: int, use: Use, is_alone: bool) -> Iterator[Case]:
    call, live = own.call, own.values.copies[leaf].tensor()
    name = call.names[leaf]
    is_index = (use.is_index or _INDEX_NAME.search(name.lower())) and not use.is_structured
    numbers = {n: v for n, v in zip(call.names, call.leaves, strict=True) if type(v) is int}
    given = {value for each, value in numbers.items() if _MARKER_NAME.search(each.lower())}
    markers = use.ignored | {value for value in use.compared if value < 0 or value in given}
    if is_alone and "ignore_index" in numbers:
        markers.add(numbers["ignore_index"])
    if is_index and use.is_sign_tested and not markers:
        markers.add(min(-1, *given, int(live.min())))
    for marker in () if call.linked else sorted(markers):
        if abs(marker) < 2**31 and not (live == marker).any():
            yield replace(
                own,
                round="padded",
                edits=(Edit(edits.pad_rows, leaf, (marker,)),),
                remark=f"{marker} in {name}",
                may_be_refused=marker not in given,
            )
    if is_index and not use.must_be_distinct and not _DISTINCT_NAME.search(name.lower()):
        repeat = Edit(edits.repeat_indices, leaf)
        yield replace(own, round="repeated", edits=(repeat,), remark=f"in {name}")


def variations(own: Case, uses: Mapping[int, Use], written: Collection[int]) -> Iterator[Case]:
    """`own` has generated values. `written` has the leaves that the reference writes to."""
    call, copies = own.call, own.values.copies
    own = replace(own, may_be_refused=True)
    integers = [leaf for leaf in copies if call.leaves[leaf].holds_indices]
    yield from _padded_masks(replace(own, may_be_refused=False), integers)
    yield from _reordered_tables(own)
    for leaf, copy in copies.items():
        name, use, live = call.names[leaf], uses.get(leaf, Use()), copy.tensor()
        # A tensor that only the kernel reads, such as an inverse, may have to agree with this one.
        is_free = all(uses.get(other, Use()).is_read for other in integers if other != leaf)
        if copy.dtype in INDEX_DTYPES and live.numel() > 1 and is_free:
            yield from _index_cases(own, leaf, use, len(integers) == 1)
        is_accumulator = leaf in written or _ACCUMULATOR_NAME.search(name.lower())
        is_kept = leaf not in own.distributions and not (use.is_index or use.is_structured)
        if is_accumulator and is_kept and live.numel() and not as_bits(live).ne(0).any():
            fill = Edit(edits.fill_with_counts, leaf)
            yield replace(own, round="nonzero", edits=(fill,), remark=f"in {name}")


def other_states(own: Case) -> Iterator[Case]:
    """For functions that change what they hold."""
    yield replace(own, state="after a call", remark="after an earlier call")
    yield replace(own, state="zeroed", remark="with held sums at zero", may_be_refused=True)


def named_in(text: str, own: Case) -> Iterator[Case]:
    """Every variation that a text may name, for a process that has not watched the reference."""
    markers = {int(each) for each in re.findall(r"\((-?\d+) in ", text)}
    for use in Use(is_read=True, is_index=True, ignored=markers), Use(is_read=True):
        yield from variations(own, dict.fromkeys(own.values.copies, use), own.values.copies)
