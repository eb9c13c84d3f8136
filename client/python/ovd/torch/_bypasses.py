"""Counts the calls that are never offered to ovd, and so appear in none of the shim's counts."""

import os
from collections import Counter
from typing import NamedTuple


class Bypass(NamedTuple):
    op: str
    caller: str  # the module's class
    why: str  # a clause, such as "its input is a DTensor"
    advice: str = ""  # a sentence, if there is anything that the user can do


_calls: Counter[Bypass] = Counter()
os.register_at_fork(after_in_child=_calls.clear)


def count(op: str, caller: str, why: str, advice: str = "") -> None:
    """
    torch.compile runs this once, while it traces, and leaves it out of the graph. So compiled calls
    count once for each trace.
    """
    _calls[Bypass(op, caller, why, advice)] += 1


# This is what torch.compiler.assume_constant_result does. Calling that would import the compiler,
# which takes seconds.
vars(count)["_dynamo_marked_constant"] = True


def counts() -> dict[Bypass, int]:
    return dict(_calls)


def reset() -> None:
    _calls.clear()
