"""Turns the counts of calls into a report."""

from collections import Counter

import torch

from ovd import _connection, _core
from ovd.torch import _native, _tallies
from ovd.torch._guard.serving import registry
from ovd.torch._report import reasons
from ovd.torch._report.report import Report, Row
from ovd.torch._tallies import Outcome, Tallies

_OUTCOMES = ("served", "not served", "bypassed")
# (op, outcome, detail, advice)
_Line = tuple[str, str, str, str]


def _is_served(outcome: Outcome) -> bool:
    return outcome.route in ("leased", "isolated") and outcome.served_by != "reference"


def _describe(outcome: Outcome, detail: str, is_op_served: bool) -> _Line:
    op, route, served_by, reason = outcome
    if _is_served(outcome) and route == "isolated":
        return op, "served", f"by {served_by}, isolated", reasons.ISOLATED_ADVICE
    if _is_served(outcome):
        return op, "served", f"by {served_by}", ""

    stock = "ran unguarded" if op in registry.names() else "ran on PyTorch"
    where = stock if route == "stock" else "ran on the reference"
    if reason in reasons.DENIALS:
        return op, "not served", f"{where}: the kernel is denied", ""
    known = reasons.DECLINES.get(reason) or reasons.Reason(reason, shows_detail=True)
    if reason == "pending" and not is_op_served:
        known = reasons.NEVER_PROVEN
    words = f"{known.words} ({detail})" if known.shows_detail and detail else known.words
    return op, "not served", f"{where}: {words}" if words else where, known.advice


def _lines(tallies: Tallies) -> Counter[_Line]:
    lines: Counter[_Line] = Counter()
    served_ops = {outcome.op for outcome in tallies.calls if _is_served(outcome)}
    for outcome, calls in tallies.calls.items():
        detail = tallies.details.get(outcome, "")
        lines[_describe(outcome, detail, outcome.op in served_ops)] += calls
    for (op, caller, why, advice), calls in tallies.bypasses.items():
        lines[op, "bypassed", f"in {caller}: {why}" if caller else why, advice] += calls
    return lines


def _denials(tallies: Tallies) -> list[str]:
    """The detail names the kernel. A guard has none, and its name is the kernel's."""
    found = []
    for outcome in tallies.calls:
        if words := reasons.DENIALS.get(outcome.reason):
            kernel, _, evidence = (tallies.details.get(outcome) or outcome.op).partition(": ")
            found.append(f"{kernel}: {words} ({outcome.reason}{evidence and ': '}{evidence})")
    return list(dict.fromkeys(found))


def _why_host() -> str:
    if status := _connection.ask_ovctl("status"):
        return status.get("backend_reason") or "it was started with --backend host"
    return "`ovctl status` says why"


def _why_no_calls() -> str:
    if _core.is_disabled():
        return "OVD_DISABLE is set"
    return _native.problem() or (
        "this process made no call that ovd serves: an RMS norm, a grouped product, "
        "a transformers model's experts or a guarded kernel"
    )


def summarise(tallies: Tallies) -> Report:
    lines = sorted(
        _lines(tallies).items(), key=lambda item: (_OUTCOMES.index(item[0][1]), -item[1], item[0])
    )
    rows = [Row(op, calls, outcome, detail) for (op, outcome, detail, _), calls in lines]
    made = Report(rows, denials=_denials(tallies))
    advice = [reasons.DENIAL_ADVICE] if made.denials else []
    advice += (each for (*_, each), _ in sorted(lines, key=lambda item: -item[1]) if each)

    if not made.served:
        made.warnings.append("NOTHING WAS SERVED" + ("" if rows else f": {_why_no_calls()}"))
    if _connection.backend() == "host" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        made.warnings.append(
            f"THIS JOB USES A GPU, AND THE DAEMON HAS ONLY THE HOST BACK END: {_why_host()}"
        )
        device_advice = reasons.DECLINES["device"].advice
        advice = [reasons.HOST_ADVICE, *(each for each in advice if each != device_advice)]
    made.advice = list(dict.fromkeys(advice))
    return made


def report() -> Report:
    """
    What ovd has served and by what, what it has not and why, and what to do about it. It covers the
    same calls as stats(), and those that bypassed ovd. Print it, or let a notebook show it.
    """
    return summarise(_tallies.since_reset())
