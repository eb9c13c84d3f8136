"""The name of a file or a folder stays a name, for every compiler and tool."""

import json
import subprocess

import pytest

from harness import FAULTY, built_with_cuda
from harness.overrides import flat_copy
from harness.rms_norm import RmsNorm

ODD_FOLDER = "@-a b,'c\"\\$(d)%s:\n"


def renamed_starter(ovctl, backend, kernel, planner):
    """In the folder `@mine`. Each name with its `@` left out is a file of bad options."""
    ovctl("override", "new", "mine", "rms_norm", "--backend", backend)
    folder = (ovctl.cwd / "mine").rename(ovctl.cwd / "@mine")
    next(folder.glob("kernel.c*")).rename(folder / kernel)
    (folder / "planner.c").rename(folder / planner)
    for name in (kernel, planner):
        if name.startswith("@"):
            (folder / name[1:]).write_text("--no-such-option --nor-this\n")
    manifest = {"version": 1, "name": "mine", "op": "rms_norm", "backend": backend}
    (folder / "override.yaml").write_text(
        json.dumps(manifest | {"source": kernel, "planner": planner})
    )
    (ovctl.cwd / "policy.yaml").write_text("version: 1\ndefaults: {allow_slower: true}\n")
    return folder


def check(ovctl, *options, status=0):
    args = ("@mine", "m=2", "n=8", "--policy", "policy.yaml", *options)
    return ovctl.json("override", "check", *args, status=status)["shapes"][0]


@pytest.mark.parametrize(
    ("kernel", "planner"),
    [("@k.c", "@p.c"), ("-x.c", "-o a,b 'c' $d %s ??.c"), ("k" * 253 + ".c", "p" * 253 + ".c")],
    ids=["at", "signs", "longest"],
)
def test_sources_for_cc(ovctl, kernel, planner):
    folder = renamed_starter(ovctl, "host", kernel, planner)
    (folder / kernel).write_bytes(b"\xef\xbb\xbf" + (folder / kernel).read_bytes())
    assert check(ovctl)["result"] == "passed"


@pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")
@pytest.mark.parametrize("kernel", ["@k.cu", "--help a,b 'c' %s.ptx"])
def test_sources_for_nvrtc(ovctl, kernel):
    folder = renamed_starter(ovctl, "cuda", kernel, "@p.c")
    (folder / "-h.h").write_text('#include "@h.h"\n')
    (folder / kernel).rename(folder / "@h.h")
    (folder / kernel).write_text('#include "-h.h"\n')
    assert check(ovctl, "--arch", "sm_90")["result"] == "compiled"

    (folder / kernel).write_text("\nint f = missing;\n")
    assert check(ovctl, "--arch", "sm_90", status=1)["detail"].startswith(f"{kernel}(2): error")


@pytest.mark.parametrize("name", ["@k.c", "fatal error: out of memory, undefined reference.c"])
def test_an_error_is_the_sources_and_names_its_line(ovctl, name):
    folder = renamed_starter(ovctl, "host", name, "planner.c")
    (folder / name).write_text("int f(void)\n{\n    return missing;\n}\n")
    shape = check(ovctl, status=1)
    assert shape["result"] == "compile_error"
    assert shape["detail"].startswith(f"./{name}:3:")


def test_folders(make_daemon):
    daemon = make_daemon(faulty="overrun")
    daemon.state = daemon.folder / ODD_FOLDER
    folder = flat_copy(FAULTY / daemon.faulty, daemon.folder / f"-{ODD_FOLDER}")
    (folder / ("n" * 255)).touch()
    daemon.overrides = [folder]
    outcome = RmsNorm(daemon.start().connect(), (4, 64)).run(wait=True)
    assert outcome.reason == "stray_write"
    daemon.ovctl("policy", "check", daemon.policy)

    text = daemon.ovctl("deny", "repro", outcome.denial, f"bug{ODD_FOLDER}").stdout
    command = text.splitlines()[-1].removeprefix("command")
    done = subprocess.run(
        command, shell=True, cwd=daemon.folder, env=daemon.env, capture_output=True, text=True
    )
    assert "stray_write" in done.stdout, done.stderr
