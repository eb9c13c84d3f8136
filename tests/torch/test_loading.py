"""What importing the package does, and how the shim gets built."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness import PATIENCE_S, wait_until
from ovd.torch import _build, _capacity, _compiler


def test_importing_starts_and_compiles_nothing(run_script, tmp_path):
    done = run_script(
        """
        import os, sys
        import ovd._core
        assert "torch" not in sys.modules
        import torch

        threads = os.listdir("/proc/self/task")
        import ovd.torch
        assert os.listdir("/proc/self/task") == threads
        assert "torch._dynamo" not in sys.modules
        assert "transformers" not in sys.modules
        assert not torch.cuda.is_initialized()
        assert "libovd" not in open("/proc/self/maps").read()
        assert ovd.torch.stats()["rms_norm"]["stock"] == 0
        """,
        env={"OVD_CACHE": str(tmp_path / "cache")},
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert not (tmp_path / "cache").exists()


def test_a_compiled_graph_can_be_the_first_use(run_script):
    done = run_script(
        """
        import torch, ovd.torch

        norm = torch.compile(ovd.torch.rms_norm, fullgraph=True, backend="aot_eager")
        x = torch.full((2,), 3.0, requires_grad=True)
        y = norm(x, eps=0.0)
        print(y.tolist(), torch.autograd.grad(y.sum(), x)[0].abs().max().item() < 1e-6)
        """
    )
    assert done.stdout == "[1.0, 1.0] True\n", done.stderr


def test_without_a_compiler_the_job_runs_stock(run_script, tmp_path):
    done = run_script(
        """
        import torch, ovd.torch

        ovd.torch.enable()
        x = torch.ones(2)
        assert not ovd.torch.warm(lambda: print(torch.rms_norm(x, (2,), eps=0).tolist()))
        try:
            ovd.torch.rms_norm(x)
        except RuntimeError as error:
            print(error)
        """,
        env={"OVD_CACHE": str(tmp_path / "cache"), "CXX": "no-such-compiler"},
    )
    assert done.returncode == 0
    assert done.stdout.startswith("[1.0, 1.0]\novd cannot start its PyTorch shim")
    assert done.stderr.count("no-such-compiler") == 1


class SlowCompiler:
    """A $CXX that notes each run, waits until it is told how to end, and then writes its output."""

    SCRIPT = """#!/bin/sh
        here=$(dirname "$0")
        echo $PPID >>"$here/runs"
        until [ -s "$here/status" ] || [ ! -d "$here" ]; do sleep 0.02; done
        while [ "$1" != -o ]; do shift; done
        echo "no such luck" >&2
        : >"$2"
        exit "$(cat "$here/status")"
    """

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "it's a cache"
        self.program = folder / "c ++"
        self.program.write_text(self.SCRIPT)
        self.program.chmod(0o755)
        (folder / "runs").touch()

    def parents(self):
        return set(map(int, (self.folder / "runs").read_text().split()))

    def builder(self):
        (pid,) = wait_until(self.parents, "the compiler to start")
        return pid

    def end(self, status=0):
        (self.folder / "status").write_text(str(status))

    def files(self):
        return sorted(path.suffix for path in self.cache.iterdir())


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    slow = SlowCompiler(tmp_path)
    monkeypatch.setenv("CXX", shlex.quote(str(slow.program)))
    monkeypatch.setenv("OVD_CACHE", str(slow.cache))
    yield slow
    slow.end()
    wait_until(lambda: not _build.is_building(), "the compile to end")


def start_job(source, **options):
    code = f"import os, signal\nfrom ovd.torch import _build\n{textwrap.dedent(source)}"
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, **options)


def test_shim_shares_the_background_compile(compiler):
    assert not _build.is_building()
    assert [_build.start(), _build.is_building(), _build.start()] == [False, True, False]
    builder = compiler.builder()
    compiler.end()
    assert _build.shim().parent == compiler.cache
    assert [_build.start(), _build.is_building()] == [True, False]
    assert compiler.parents() == {builder} != {os.getpid()}
    wait_until(lambda: compiler.files() == [".lock", ".so"], "the drafts to go")


def test_ranks_that_start_together_start_one_compile_which_outlives_them(compiler, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"print(file=open({str(tmp_path / 'hooks')!r}, 'a'))"
    )
    reader, writer = os.pipe()
    job = start_job(
        """
        for _ in range(3):
            os.fork()
        started = _build.start()
        try:
            while True:
                os.wait()
        except ChildProcessError:
            os.write(1, b"%d" % started)
        if os.getpid() == os.getpgrp():
            os.killpg(0, signal.SIGKILL)
        os._exit(0)
        """,
        start_new_session=True,
        pass_fds=[writer],
        env={**os.environ, "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"},
    )
    os.close(writer)
    assert job.communicate(timeout=2 * PATIENCE_S)[0] == b"0" * 8
    with open(reader, "rb", buffering=0) as pipe:
        os.set_blocking(reader, False)
        assert pipe.read() == b""
    builder = compiler.builder()
    assert "libtorch" not in Path(f"/proc/{builder}/maps").read_text()
    assert (tmp_path / "hooks").read_text() == "\n"
    compiler.end()
    assert _build.shim().exists()
    assert compiler.parents() == {builder}


def test_a_failed_background_compile_is_tried_again_only_by_a_later_job(compiler):
    compiler.end(1)
    usual = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert not _build.start()
    finally:
        signal.signal(signal.SIGCHLD, usual)
    wait_until(lambda: not _build.is_building(), "the compile to fail")
    compiler.end()
    assert not _build.start()
    with pytest.raises(subprocess.SubprocessError, match="failed:\nno such luck"):
        _build.shim()
    assert (len(compiler.parents()), compiler.files()) == (1, [".lock"])
    assert start_job("print(_build.shim().exists())").communicate()[0] == b"True\n"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_shim_takes_over_from_a_background_compile_that_was_killed(compiler, how):
    _build.start()
    os.killpg(os.getpgid(compiler.builder()), how)
    compiler.end()
    assert _build.shim().exists()
    assert os.getpid() in compiler.parents()
    assert compiler.files() == [".lock", ".so"]


def test_a_wait_is_announced_on_a_terminal(compiler):
    _build.start()
    ours, theirs = os.openpty()
    with start_job("_build.shim()", stderr=theirs) as job, open(ours) as terminal:
        os.close(theirs)
        said = terminal.readline()
        compiler.end()
        assert job.wait() == 0
    assert said.startswith("ovd: waiting for the compile for PyTorch")


@pytest.mark.parametrize(
    ("name", "value"), [("CXX", "no-such-compiler"), ("CXX", "it's"), ("OVD_CACHE", "/proc/ovd")]
)
def test_start_raises_if_no_compile_could_work(compiler, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(OSError, match=value):
        _build.start()
    assert not _build.is_building()


@pytest.mark.parametrize(
    ("cores", "gib", "units"),
    [(0, 64, 1), (2, 64, 1), (4, 64, 3), (96, 64, 8), (96, 5, 2), (96, 1, 1)],
)
def test_the_units_suit_the_cores_and_the_memory(monkeypatch, tmp_path, cores, gib, units):
    monkeypatch.setattr(_capacity, "cores", lambda: cores)
    monkeypatch.setattr(_capacity, "free_bytes", lambda: gib << 30)
    assert _build._job(tmp_path).unit_count == units


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "100000 100000", "memory.max": "5000", "memory.stat": "file 9\nanon 1000"},
        {"cpu.cfs_quota_us": "50", "cpu.cfs_period_us": "50", "memory.limit_in_bytes": "4000"},
    ],
    ids=["version-2", "version-1"],
)
def test_a_containers_limits_count(monkeypatch, tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(_capacity, "_cgroups", lambda: [tmp_path / "unlimited", tmp_path])
    assert (_capacity.cores(), _capacity.free_bytes()) == (1, 4000)


@pytest.mark.parametrize("linkage", ['extern "C"', "static"], ids=["apart", "only-together"])
def test_every_source_is_in_the_result_whatever_the_units(tmp_path, linkage):
    (tmp_path / "a.cpp").write_text(f"{linkage} int a() {{ return 4; }}")
    declared = "" if linkage == "static" else 'extern "C" int a();'
    (tmp_path / "b.cpp").write_text(f'{declared} extern "C" int b() {{ return a(); }}')
    (tmp_path / "c.cpp").write_text('extern "C" int b(); int main() { return b() + 1; }')
    output = tmp_path / "program"
    sources = ["a.cpp", "b.cpp", "c.cpp"]
    _compiler.run(_compiler.Job(["c++"], [f"-I{tmp_path}"], [], sources, 2, str(output)))
    assert subprocess.run([output]).returncode == 5
