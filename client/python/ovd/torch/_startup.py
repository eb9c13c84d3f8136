"""What ovd-run and `python -m ovd.torch` turn on in each process of a job."""

import json
import multiprocessing
import multiprocessing.util
import os
from collections.abc import Callable

from ovd import _connection, _core
from ovd.torch import _hooks, _late_start, _native, _tallies
from ovd.torch._autopatch import patch_new_models
from ovd.torch._report import reporter
from ovd.torch._report.summary import summarise
from ovd.torch._session import stats

_is_started = False


def _print_report() -> None:
    tallies = _tallies.since_start()
    has_calls = bool(tallies.calls or tallies.bypasses)
    # A job that runs without ovd has said why already.
    if reporter.claim_report(has_calls) and not _native.problem():
        _core.say(str(summarise(tallies)))
    # A data loader's workers make no calls, so they print nothing.
    if os.environ.get("OVD_RUN") == "stats" and (has_calls or reporter.is_own_process()):
        _core.say(f"ovd: stats: {json.dumps(stats())}")


def _report_at_exit(_: object = None) -> None:
    """A finalizer, unlike atexit, also runs in multiprocessing's workers."""
    multiprocessing.util.Finalize(None, _print_report, exitpriority=-1)


def _start_once() -> None:
    global _is_started
    if _is_started:
        return
    _is_started = True
    reporter.start()
    patch_new_models()
    _report_at_exit()
    multiprocessing.util.register_after_fork(_report_at_exit, _report_at_exit)


def start_in_background(give_up: Callable[[str], None]) -> None:
    """For ovd-run, once the job has imported torch. `give_up` tells why ovd cannot start."""
    try:
        problem = _connection.ensure_daemon()
    except (OSError, ValueError) as error:
        problem = str(error)
    if problem:
        give_up(problem)
    elif not _is_started and _late_start.begin(_hooks.hook_kernels, give_up):
        _start_once()


def start_now(print_stats: bool) -> None:
    """For `python -m ovd.torch`. The Pythons that the script starts are served as by ovd-run."""
    if _core.is_disabled():
        return
    site = str(_core.PACKAGE / "_site")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
    os.environ["OVD_RUN"] = "stats" if print_stats else "on"
    _hooks.enable()
    _start_once()
