"""The reasons for which a call is not served, in plain words, with what a user can do."""

from typing import NamedTuple


class Reason(NamedTuple):
    words: str
    advice: str = ""
    # Whether libovd's detail tells a user more than the words do.
    shows_detail: bool = False


_SEE_TOP = "Run `ovctl top --once` during the job, to see each shape's state."

DECLINES = {
    "policy": Reason("the policy asks for no kernel here", "`ovctl policy show` has the rules."),
    "unsupported": Reason("ovd has no kernel for such a call"),
    "unwanted": Reason("PyTorch's own kernel is faster"),
    "pending": Reason("the kernel was not proven yet"),
    "no_daemon": Reason(
        "no daemon answered",
        "Start the job with `ovd-run`, and check that any $OVD_SOCKET is right.",
        shows_detail=True,
    ),
    "capturing": Reason(
        "a CUDA graph was captured before the kernel was ready",
        "Call `ovd.torch.warm(step)` before you capture a graph.",
    ),
    "frozen": Reason(
        "it had no kernel at freeze()", "Warm every shape before you call `ovd.torch.freeze()`."
    ),
    "device": Reason(
        "the daemon does not serve this device",
        "`ovctl status` lists the daemon's devices. One that has GPUs serves no CPU tensor.",
    ),
    "invalid": Reason("the call breaks the op's contract", shows_detail=True),
    "trouble": Reason("ovd had trouble", _SEE_TOP, shows_detail=True),
    "error": Reason("ovd had an error", _SEE_TOP, shows_detail=True),
}

# When an op's calls were pending to the end, that is no longer the ordinary start of a job.
NEVER_PROVEN = Reason(
    DECLINES["pending"].words,
    "Run the job again, since proofs are kept. If it stays unproven, `ovctl status` says why.",
    shows_detail=True,
)

DENIALS = {
    "planner_fault": "its planner failed",
    "compile_error": "it does not compile",
    "compile_timeout": "its compile took too long",
    "compile_memory": "its compile took too much memory",
    "no_native_code": "it has no code for this GPU",
    "local_memory": "it needs too much local memory",
    "launch_timeout": "it hung",
    "launch_fault": "it faulted",
    "wrong_result": "it gave wrong results",
    "stray_write": "it wrote out of bounds",
    "nondeterministic": "its results varied",
    "slower": "it was slower than the reference",
    "operator": "an operator has banned it",
}
DENIAL_ADVICE = (
    "`ovctl deny list` shows each denial, and `ovctl deny repro ID DIR` packs one for its author."
)
ISOLATED_ADVICE = "Isolated calls are slow. `ovctl top --once` says why they were not leased."
HOST_ADVICE = "Mend that, stop the daemon (`ovctl status` has its pid), and run the job again."
