"""Children give up the rights that they do not need, and the daemon works where Linux cannot."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import both_backends
from harness.rms_norm import RmsNorm
from harness.wire import verdict

# C that tries each action on the test's own files and daemon, and logs the ones that succeeded.
TRY_EVERYTHING = r"""
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
#define TRY(name, call) if ((call) >= 0) dprintf(2, " " name)
__attribute__((constructor)) static void try_everything(void)
{
    char ring[120] = {0};

    dprintf(2, "allowed:");
    TRY("read", open(FOLDER "/file", O_RDONLY));
    TRY("write", open(FOLDER "/file", O_WRONLY));
    TRY("create", open(FOLDER "/new", O_WRONLY | O_CREAT, 0600));
    TRY("truncate", truncate(FOLDER "/file", 0));
    TRY("chmod", chmod(FOLDER "/file", 0777));
    TRY("touch", utimensat(AT_FDCWD, FOLDER "/file", NULL, 0));
    TRY("mkdir", mkdir(FOLDER "/folder", 0700));
    TRY("symlink", symlink("file", FOLDER "/link"));
    TRY("link", link(FOLDER "/file", FOLDER "/second"));
    TRY("rename", rename(FOLDER "/spare", FOLDER "/renamed"));
    TRY("unlink", unlink(FOLDER "/spare"));
    TRY("tcp", socket(AF_INET, SOCK_STREAM, 0));
    TRY("udp", socket(AF_INET6, SOCK_DGRAM, 0));
    TRY("unix", socket(AF_UNIX, SOCK_STREAM, 0));
    TRY("io_uring", syscall(SYS_io_uring_setup, 1, ring));
    TRY("signal", kill(TEST_PID, 0));
    dprintf(2, "\n");
}
"""

# Runs its second and later arguments where the system calls named in the first do not exist.
WITHOUT_CALLS = """
import ctypes, errno, os, sys
seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
allow, fail, pr_set_seccomp, equal = 0x7FFF0000, 0x50000 | errno.ENOSYS, 22, 4
rules = ctypes.c_void_p(seccomp.seccomp_init(allow))
only_seccomp = (ctypes.c_uint32 * 6)(0, equal, pr_set_seccomp, 0, 0, 0)
for name in sys.argv[1].split():
    call = seccomp.seccomp_syscall_resolve_name(name.encode())
    assert not seccomp.seccomp_rule_add_array(rules, fail, call, name == "prctl", only_seccomp)
assert not seccomp.seccomp_load(rules)
os.execv(sys.argv[2], sys.argv[2:])
"""


def scopes_signals():
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 12)


def start_confined(daemon):
    status = daemon.start().connect().status()
    if status.sandbox != "full":
        pytest.skip(status.sandbox_reason)
    return daemon


def contents(folder):
    return {
        path.name: (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)
        for path in folder.iterdir()
    }


@pytest.fixture
def outside(tmp_path):
    """A folder that no child may change."""
    folder = tmp_path / "outside"
    folder.mkdir()
    for name in ("file", "spare"):
        (folder / name).write_text("precious")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


def source_for(folder):
    return f'#define FOLDER "{folder}"\n#define TEST_PID {os.getpid()}\n{TRY_EVERYTHING}'


def assert_allowed(log, *expected):
    lines = re.findall(r"allowed:(.*)", log)
    assert lines
    for line in lines:
        assert set(line.split()) == {*expected, *([] if scopes_signals() else ["signal"])}


@pytest.mark.parametrize("part", ["planner.c", "kernel.c"])
def test_an_overrides_code_can_only_read(make_daemon, outside, part):
    daemon = make_daemon(use=["mine"], allow_slower=True)
    folder = daemon.folder / "mine"
    daemon.ovctl("override", "new", "mine", "rms_norm", "--backend", "host")
    with open(folder / part, "a") as source:
        source.write(source_for(outside))
    daemon.overrides.append(folder)
    assert RmsNorm(start_confined(daemon).connect(), (4, 64)).run(wait=True).served_by == "mine"
    assert_allowed(daemon.log(), "read")


def test_a_compiler_writes_only_in_its_own_folder(make_daemon, outside, tmp_path):
    daemon = make_daemon()
    program, compiler = tmp_path / "try", tmp_path / "cc"
    source = source_for(outside) + "int main(void) { return 1; }"
    subprocess.run(["cc", "-x", "c", "-", "-o", program], input=source, text=True, check=True)
    # Only compiles of overrides have -shared. They fail, so what the program prints is evidence.
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *-shared*) echo own >"$TMPDIR/own" && exec "{program}" ;; esac\n'
        'exec cc "$@"\n'
    )
    compiler.chmod(0o755)
    daemon.env["OVD_CC"] = str(compiler)
    client = start_confined(daemon).connect()
    RmsNorm(client, (4, 64)).run(wait=True)
    (denial,) = client.denials()
    evidence = daemon.ovctl.json("deny", "show", denial.id)["evidence"]
    # A compiler's chmod and touch report success, and the fixture checks that they did nothing.
    assert_allowed(evidence, "read", "chmod", "touch")


@pytest.mark.parametrize(
    "action",
    ['echo "$*" >>"$0.log"', f'{sys.executable} -c "import socket; socket.socket()"'],
    ids=["keeps a log", "needs a socket"],
)
def test_a_compiler_that_the_sandbox_stops_gets_nothing_denied(make_daemon, tmp_path, action):
    compiler = tmp_path / "cc"
    compiler.write_text(f'#!/bin/sh\nset -e\n{action}\nexec cc "$@"\n')
    compiler.chmod(0o755)
    daemon = start_confined(make_daemon(env={"OVD_CC": str(compiler)}))
    client = daemon.connect()
    outcome = RmsNorm(client, (4, 64)).run(wait=True)
    assert verdict(outcome) == ("reference", "pending")
    assert "the C compiler could not work" in outcome.detail + daemon.log()
    assert not client.denials()


@both_backends
def test_each_child_runs_under_a_filter(make_daemon):
    daemon = start_confined(make_daemon(allow_slower=True))
    assert RmsNorm(daemon.connect(), (4, 64)).run(wait=True).served_by == daemon.shipped

    def filters(pid):
        status = Path(f"/proc/{pid}/status").read_text()
        return int(re.search(r"Seccomp_filters:\s*(\d+)", status)[1])

    for name in ("ovd-planner", "ovd-executor", "ovd-trial", "ovd-store"):
        daemon.connect().deny("rms_norm.host", f"n={len(name)}")
        assert filters(daemon.child(name).pid) == filters(daemon.pid) + 1, name


@pytest.mark.parametrize(
    ("calls", "sandbox", "lacking"),
    [
        ("landlock_create_ruleset", "partial", ["Landlock"]),
        ("seccomp prctl", "partial", ["seccomp"]),
        ("landlock_create_ruleset seccomp prctl", "none", ["Landlock", "seccomp"]),
    ],
)
def test_status_says_what_linux_lacks(make_daemon, calls, sandbox, lacking):
    start_confined(make_daemon())
    daemon = make_daemon(allow_slower=True)
    daemon.wrapper = [sys.executable, "-c", WITHOUT_CALLS, calls]
    assert RmsNorm(daemon.start().connect(), (4, 64)).run(wait=True).served_by == daemon.shipped
    status = daemon.ovctl.json("status")
    assert (status["sandbox"], status["health"]) == (sandbox, "ok")
    assert re.findall(r"(\w+) is not available", status["sandbox_reason"]) == lacking
    assert f"{sandbox}, because {lacking[0]} is not available" in daemon.ovctl("status").stdout


@pytest.mark.skipif(not shutil.which("ccache"), reason="no ccache")
def test_cc_may_be_a_link_to_ccache(make_daemon, tmp_path):
    (tmp_path / "cc").symlink_to(shutil.which("ccache"))
    daemon = make_daemon(allow_slower=True, env={"OVD_CC": str(tmp_path / "cc")})
    assert RmsNorm(daemon.start().connect(), (4, 64)).run(wait=True).served_by == daemon.shipped
