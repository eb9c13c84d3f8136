"""Finds the numbers among a guard's arguments that change from call to call."""

import ctypes

from ovd.torch._guard.calls.call_class import Call

# An argument varies once it has had more values than this, in calls that are otherwise alike. An
# integer is more often a mode or a size, for which a kernel is compiled anew.
_MOST_VALUES = {float: 3, int: 4}
_MOST_FAMILIES = 4096
_MASK_BITS = 64


class Scalars:
    def __init__(self) -> None:
        self.mask = ctypes.c_uint64()  # `varying`, for the shim
        self.varying: frozenset[int] = frozenset()
        self._seen: dict[tuple[str, int], set[object]] = {}
        self._is_fixed = False

    def observe(self, call: Call) -> bool:
        """Notes a new call's values. True if that has changed `varying`."""
        if self._is_fixed:
            return False
        if len(self._seen) > _MOST_FAMILIES:
            self._seen.clear()
        found = set()
        for leaf, value in call.scalars.items():
            values = self._seen.setdefault((call.family, leaf), set())
            values.add(value)
            if leaf < _MASK_BITS and len(values) > _MOST_VALUES.get(type(value), len(values)):
                found.add(leaf)
        return self._set(self.varying | found)

    def fix(self) -> bool:
        """For a kernel that is right only for some values. True if that has changed `varying`."""
        self._is_fixed = True
        return self._set(frozenset())

    def _set(self, varying: frozenset[int]) -> bool:
        is_change = varying != self.varying
        self.varying, self.mask.value = varying, sum(1 << leaf for leaf in varying)
        return is_change
