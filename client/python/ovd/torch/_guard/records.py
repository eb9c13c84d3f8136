"""The values that a job, its fork server and a trial worker pass to each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# In `overwrites`, this stands for the gradients that the backward pass is given.
INCOMING_GRADIENTS = "grad_output"


def may_change_state(notes: Mapping[str, Any]) -> bool:
    """Takes a proof's notes, or any that have the `held` of checks/held_state.py."""
    return bool(notes.get("held")) and notes["held"]["names"] != []


class GuardError(ValueError):
    """A kernel, its reference or its options cannot be guarded as they are."""


@dataclass(frozen=True)
class Options:
    """What guard() was told. An argument is given by its name or its position."""

    # The dimensions that count tokens. None has them guessed, and {} means that there are none.
    tokens: Mapping[str | int, int | Sequence[int]] | None = None
    # Takes generated arguments, and edits their tensors in place to make them valid.
    make_valid: Function | None = None
    # An error that is allowed besides the usual, as a share of the size of nearby results.
    tolerance: float = 0.0
    # The arguments whose contents the kernel may destroy, in either pass.
    overwrites: tuple[str | int, ...] = ()
    # Takes a finished call's arguments, and zeroes the parts that the kernel leaves unspecified.
    clear_unspecified: Function | None = None
    # The names of the positional parameters, as far as the signatures tell.
    parameters: tuple[str, ...] = ()
    # The names of the keyword-only parameters.
    keywords: tuple[str, ...] = ()


@dataclass(frozen=True)
class Pair:
    """A kernel and its reference."""

    name: str
    kernel: Function
    reference: Function
    options: Options


@dataclass(frozen=True)
class ClassName:
    """A call, as the daemon knows it."""

    name: str
    identity: str
    keys: str
    device: str


@dataclass(frozen=True)
class Settings:
    """The policy's settings for a call."""

    compile_timeout_s: float = 30.0
    launch_timeout_s: float = 2.0
    compile_memory_bytes: int = 4 << 30
    trial_memory_bytes: int = 0  # 0 if only the free memory limits a trial
    audit_share: float = 0.0
    audit_auto: bool = True
    allow_nondeterministic: bool = False
    first_call: str = "auto"


@dataclass(frozen=True)
class Verdict:
    """As the message Verdict in ovd.proto. `notes` is sent as JSON."""

    reason: str = ""
    detail: str = ""
    evidence: str = ""
    script: str = ""
    live: bool = False
    least_tokens: int = 0
    most_tokens: int = 0
    kernel_us: float = 0.0
    reference_us: float = 0.0
    bytes: int = 0
    cases: int = 0
    notes: dict[str, Any] = field(default_factory=dict)
