"""Failures that are easy to pin on the wrong party, or on nobody."""

import os
import resource
import signal
import subprocess

import numpy as np
import pytest

from harness import FAULTY, wait_until
from harness.overrides import flat_copy
from harness.rms_norm import RmsNorm
from harness.sanitizers import built_with_asan
from harness.wire import WireError, verdict

pytestmark = pytest.mark.warm_cache

MANIFEST = "version: 1\nname: mine\nop: rms_norm\nbackend: host\nsource: kernel.c\n"


def install(daemon, after_each_row, plan=""):
    """A right host kernel that also runs a statement, and whose planner does too."""
    folder = daemon.folder / "mine"
    flat_copy(FAULTY / "fault.host", folder)
    (folder / "override.yaml").write_text(MANIFEST)
    (folder / "kernel.c").write_text(
        '#define _GNU_SOURCE\n#include <fenv.h>\n#include <time.h>\n#include "kernel.h"\n'
        "FUNCTION void do_row(const struct job *job, long long row)\n"
        f"{{\n    normalise_row(job, row);\n    {after_each_row}\n}}\n"
    )
    (folder / "planner.c").write_text(
        '#include "plan.h"\n'
        "void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,\n"
        f'    struct ovd_plan *plan) {{ plan_rows(problem, "rms_norm", plan); {plan} }}\n'
    )
    daemon.overrides.append(folder)


def test_source_that_quotes_the_machines_troubles_is_still_denied(make_daemon):
    daemon = make_daemon(use=["mine"])
    install(daemon, 'if (!undeclared) puts("out of memory");')
    assert RmsNorm(daemon.start().connect(), (4, 64)).run(wait=True).reason == "compile_error"


def test_workspace_overrun_is_the_kernels_fault(make_daemon, take_reports):
    daemon = make_daemon(use=["mine"], allow_slower=True, audit="0%")
    install(
        daemon,
        "if (meets_magic(job, row)) memset(job->workspace, 0, 4096 + 64);",
        "plan->workspace_bytes = 4096; ovd_pass_workspace(&plan->launches[0], 0);"
        'ovd_define(plan, "WORKSPACE", 1);',
    )
    call = RmsNorm(daemon.start().connect(), (4, 64), magic=True)
    assert call.run(wait=True).reason == "launch_fault"
    # ASan checks the kernel's memset. That shows, too, that a child's report reaches the suite.
    assert ("WRITE of size 4160" in take_reports()) == built_with_asan()


def test_kernel_that_spoils_the_process_gets_no_other_denied(make_daemon):
    rule = {"match": {"n": 64}, "use": "mine", "allow_slower": True, "audit": "0%"}
    daemon = make_daemon(rules=[rule])
    install(daemon, "if (meets_magic(job, row)) feenableexcept(FE_DIVBYZERO);")
    client = daemon.start().connect()
    divides_by_zero = RmsNorm(client, (4, 32), eps=0.0)
    divides_by_zero.x.store(np.zeros((4, 32)))
    assert RmsNorm(client, (4, 64), magic=True).run(wait=True).served_by == "mine"
    assert divides_by_zero.run(wait=True).served_by == daemon.shipped
    assert not client.denials()


def test_limit_on_file_size_denies_nothing(daemon, client):
    call = RmsNorm(client, (4, 64))
    call.run(reference=True)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (6000, resource.RLIM_INFINITY))
    assert verdict(call.run(wait=True)) == ("reference", "pending")
    assert not client.denials()


def test_library_that_is_being_upgraded_denies_nothing(make_daemon):
    daemon = make_daemon()
    libraries = daemon.folder / "lib"
    libraries.mkdir()
    daemon.env["LD_LIBRARY_PATH"] = f"{libraries}:{os.environ.get('LD_LIBRARY_PATH', libraries)}"
    call = RmsNorm(daemon.start().connect(), (4, 64))
    call.run(wait=True)
    os.kill(daemon.child("ovd-planner").pid, signal.SIGKILL)
    wait_until(lambda: not daemon.children("ovd-planner"), "the planner to go")

    (libraries / "libuv.so.1").touch()
    assert verdict(RmsNorm(call.client, (8, 64)).run(wait=True)) == ("reference", "pending")
    assert not call.client.denials()


def test_log_that_nobody_reads_does_not_stop_the_watchdog(make_daemon):
    daemon = make_daemon(use=["mine"], launch_timeout="500ms")
    install(daemon, 'fprintf(stderr, "row %lld\\n", row);')
    with subprocess.Popen(["sleep", "60"], stdin=subprocess.PIPE) as deaf:
        try:
            daemon.wrapper = ["sh", "-c", f'exec "$@" 2>/proc/{deaf.pid}/fd/0', "sh"]
            call = RmsNorm(daemon.start().connect(), (20000, 8))
            assert call.run(wait=True).reason == "launch_timeout"
        finally:
            deaf.kill()


def test_abandoned_explains_do_not_hold_up_the_planner(start_daemon):
    daemon = start_daemon(faulty="planner_hang")
    client = daemon.connect()
    RmsNorm(client, (2, 64)).run(wait=True)
    with daemon.connect() as curious:
        for n in range(1, 21):
            curious.send(explain={"op": "rms_norm", "keys": ["m=3", f"n={n}", "dtype=f32"]})
        curious.status()
    assert RmsNorm(client, (20, 64)).run(wait=True, timeout=12).served_by == daemon.faulty
    assert not client.denials()


def test_timeout_after_a_failed_launch_admits_that_the_op_started(start_daemon):
    client = start_daemon(faulty="spin", launch_timeout="1500ms").connect()
    RmsNorm(client, (3, 64)).run(wait=True)
    with pytest.raises(WireError, match=r"ERROR_TIMEOUT.*spoilt its outputs"):
        RmsNorm(client, (3, 64), magic=True).run(timeout=1)
