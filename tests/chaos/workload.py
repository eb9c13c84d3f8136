"""What the clients ask for, the overrides that serve it, and the policies that say so."""

from typing import NamedTuple

LONG_ROW = 4096  # from which compile_error does not compile


class Kind(NamedTuple):
    """Calls with rows of length n. `override` is in tests/faulty; with None, the shipped serves."""

    n: int
    dtype: str = "f32"
    in_place: bool = False
    override: str | None = None
    denied_for: str | None = None  # the one reason for which it deserves a denial
    magic: bool = False

    def __str__(self):
        flags = [name for name in ("in_place", "magic") if getattr(self, name)]
        return ",".join([str(self.n), self.dtype, *flags])

    def row_counts(self):
        """All that sample.c may draw."""
        return range(1, min(8, 8192 // self.n) + 1)


SHIPPED = [Kind(64), Kind(64, in_place=True), Kind(1000, "bf16"), Kind(1000, "bf16", in_place=True)]
BUSY = {"n": 1000}  # the keys of a third of all calls
OTHERS = [
    Kind(80, override="workspace"),
    Kind(96, override="fault", denied_for="launch_fault", magic=True),
    Kind(88, in_place=True, override="fault", denied_for="launch_fault", magic=True),
    Kind(104, override="spin", denied_for="launch_timeout", magic=True),
    Kind(112, override="wrong_row", denied_for="wrong_result"),
    Kind(LONG_ROW, override="compile_error", denied_for="compile_error"),
]
HOST_ONLY = [Kind(120, override="planner_crash", denied_for="planner_fault")]

INVALID_POLICIES = [
    "version: 1\nrules: [",
    "version: 1\ndefaults: {launch_timeout: soon}\n",
    "version: 1\ndefaults: {use: no_such_override}\n",
    "version: 99\n",
    "",
]
# Each is the defaults of a valid policy.
POLICY_DEFAULTS = [
    {},
    {"run": "isolated"},
    {"audit": "10%"},
    {"first_call": "wait"},
    {"use": "reference"},
]


def kinds(backend):
    return SHIPPED + OTHERS + (HOST_ONLY if backend == "host" else [])


def policy(backend, defaults=None, bans=()):
    """A rule gives each override its own row length, so that nothing else can stand in for it."""
    rules = {
        kind.n: {
            "match": {"op": "rms_norm", "n": {"min": LONG_ROW} if kind.n == LONG_ROW else kind.n},
            "use": f"{kind.override}.{backend}",
            "allow_slower": True,
            **({"launch_timeout": "300ms"} if kind.override == "spin" else {}),
        }
        for kind in kinds(backend)
        if kind.override
    }
    defaults = {"use": f"rms_norm.{backend}", **(defaults or {})}
    deny = [{"override": f"rms_norm.{backend}", "match": keys} for keys in bans]
    return {"defaults": defaults, "rules": list(rules.values()), "deny": deny}
