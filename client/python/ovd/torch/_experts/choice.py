"""The name of the experts implementation, as a transformers model's config holds it."""

import enum
import importlib
from typing import Any

MOE_MODULE = "transformers.integrations.moe"
NAME = "ovd"


class Patched(enum.StrEnum):
    """
    The string "ovd" as patch() writes it in a config. Its type tells it from an "ovd" that the user
    chose. Each member is named after the implementation that it replaced.
    """

    def previous(self) -> str:
        return self.name.lower()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Pickles as what it has replaced, so that what is saved runs without ovd."""
        return str, (self.previous(),)

    def __deepcopy__(self, memo: object) -> "Patched":
        return self


# Each member has a class of its own, since in one enum, members of equal value are aliases.
class _FromAuto(Patched):
    AUTO = NAME


class _FromGroupedMM(Patched):
    GROUPED_MM = NAME


REPLACEMENTS = {each.previous(): each for each in (_FromAuto.AUTO, _FromGroupedMM.GROUPED_MM)}


def implementations() -> Any:
    return importlib.import_module(MOE_MODULE).ALL_EXPERTS_FUNCTIONS


def default_choice() -> str:
    """transformers' default, which is "auto" in the versions that have that."""
    return "auto" if "auto" in implementations() else "grouped_mm"


def choice_of(config: Any) -> str | None:
    return getattr(config, "_experts_implementation", None)
