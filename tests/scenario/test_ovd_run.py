"""ovd-run: the daemon that it starts, the command that it becomes, and its hook into Python."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BUILD, PATIENCE_S, stays_true, wait_until
from harness.sanitizers import built_with_asan

SITE = BUILD / "python/ovd/_site"
WITHOUT = "ovd: the job runs without ovd: "


def test_ranks_that_start_together_start_one_daemon(home):
    status = (BUILD / "bin/ovctl", "--json", "status")
    ranks = [home.spawn(home.ovd_run, *status) for _ in range(8)]
    outputs = [rank.communicate(timeout=PATIENCE_S) for rank in ranks]

    (daemon,) = home.daemons()
    assert {(json.loads(out)["pid"], err) for out, err in outputs} == {(daemon.pid, "")}
    log = home.socket.with_suffix(".sock.log").read_text()
    assert log.count("is listening") == 1
    assert b"--idle-stop" in Path(f"/proc/{daemon.pid}/cmdline").read_bytes()


def test_the_daemon_keeps_nothing_of_the_job(home):
    with open(home.write("held", "")) as held:
        home.served(
            "true",
            env={"CUDA_VISIBLE_DEVICES": "3", "CUDA_LAUNCH_BLOCKING": "1"},
            pass_fds=[held.fileno()],
            preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]),
        )
    (daemon,) = home.daemons()
    proc = Path(f"/proc/{daemon.pid}")
    assert daemon.session == daemon.pid
    assert (proc / "cwd").readlink() == Path("/")
    assert held.name not in [str(each.resolve()) for each in (proc / "fd").iterdir()]
    variables = (proc / "environ").read_bytes()
    assert b"CUDA_VISIBLE_DEVICES=" not in variables
    assert b"CUDA_LAUNCH_BLOCKING=" not in variables
    assert os.sched_getaffinity(daemon.pid) >= os.sched_getaffinity(0)


def test_the_daemon_looks_for_nvrtc_among_the_packages_of_the_pythons_on_the_path(home):
    for folder in ("bin", "lib/python3.13/site-packages"):
        (home.folder / "venv" / folder).mkdir(parents=True)
    path = f"{home.folder}/venv/bin:{os.environ['PATH']}"
    home.served("true", env={"PATH": path, "OVD_CUDA_PATH": "/mine"})
    (daemon,) = home.daemons()
    wanted = f"OVD_CUDA_PATH=/mine:{home.folder}/venv/bin/../lib/python3.13/site-packages"
    assert wanted in Path(f"/proc/{daemon.pid}/environ").read_text()


def test_a_daemon_that_answers_is_used(home, daemon):
    assert home.served("true", env={"OVD_SOCKET": daemon.socket}).stderr == ""
    assert not home.daemons()


def test_a_killed_daemon_is_replaced(home):
    home.served("true")
    (first,) = home.daemons()
    os.kill(first.pid, signal.SIGKILL)
    os.waitpid(first.pid, 0)
    assert home.served("true").stderr == ""
    assert home.ovctl.json("status")["pid"] != first.pid


def test_machines_that_share_a_home_folder_each_get_a_state(home):
    home.served("true")
    done = home.served("true", env={"XDG_RUNTIME_DIR": home.folder / "other"})
    own = Path(f"{home.state}-{os.uname().nodename}")
    assert done.stderr.endswith(f"keeps its state in {own}\n")
    assert len(home.daemons()) == 2
    assert (own / "denials").is_dir()


def test_the_command_is_the_same_process_with_the_same_settings(home):
    def unusual_signals():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    for command in (("grep", "^Sig[BIP]", "/proc/self/status"), ("ls", "/proc/self/fd")):
        plain = home.run(*command, preexec_fn=unusual_signals)
        assert home.served(*command, preexec_fn=unusual_signals).stdout == plain.stdout
        home.stop_daemons()
    with home.spawn(home.ovd_run, "sh", "-c", "echo $$; exit 7") as job:
        assert (int(job.stdout.read()), job.wait()) == (job.pid, 7)
    home.served("sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)
    assert home.served("--", "printf", "%s|", "--help", "", "a b").stdout == "--help||a b|"


def test_ctrl_c_reaches_the_command_and_not_the_daemon(home):
    near, far = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), far)
    script = "test -t 0 && echo ready && exec sleep 30"
    with home.spawn(
        home.ovd_run, "sh", "-c", script, preexec_fn=lambda: os.login_tty(0), **streams
    ) as job:
        assert os.read(near, 100).startswith(b"ready")
        os.write(near, b"\x03")
        assert job.wait(PATIENCE_S) == -signal.SIGINT
    os.close(near)
    os.close(far)
    stays_true(home.daemons, "the daemon runs")


def test_it_works_with_its_standard_descriptors_closed(home):
    home.served("true", preexec_fn=lambda: os.closerange(0, 3))
    assert home.ovctl.json("status")["health"]


@pytest.mark.parametrize(
    ("trouble", "why"),
    [
        ("policy", "the daemon cannot start: "),
        ("XDG_STATE_HOME", "the daemon cannot start: "),
        ("XDG_RUNTIME_DIR", "cannot make a socket for the daemon: "),
        ("OVD_SOCKET", "cannot reach the daemon: "),
    ],
)
def test_if_ovd_cannot_start_the_job_runs_as_stock(home, trouble, why):
    blocker = home.write("file", "")
    env = {trouble: blocker / "below", "PYTHONPATH": None}
    if trouble == "policy":
        home.write_policy("frist_call: wait")
    done = home.served("sh", "-c", 'echo "[$PYTHONPATH$OVD_RUN]"; exit 3', env=env, status=3)

    (line,) = done.stderr.splitlines()
    assert line.startswith(WITHOUT + why)
    assert ("frist_call" if trouble == "policy" else str(blocker)) in line
    assert done.stdout == "[]\n"
    assert not home.daemons()


@pytest.mark.parametrize(("value", "is_on"), [("1", False), ("true", False), ("0", True)])
def test_ovd_disable(home, value, is_on):
    done = home.served("sh", "-c", "echo $OVD_RUN", env={"OVD_DISABLE": value})
    assert (bool(done.stdout.strip()), bool(home.daemons()), done.stderr) == (is_on, is_on, "")


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        ([], 125, "expected a command"),
        (["--stats", "true"], 125, "unknown option --stats"),
        (["--start-daemon", "true"], 125, "takes no command"),
        (["no-such-command"], 127, "cannot run 'no-such-command': No such file"),
        (["./train.py"], 126, "put `python` before it"),
    ],
)
def test_wrong_usage(home, words, status, complaint):
    home.write("train.py", "")
    assert complaint in home.served(*words, status=status).stderr


def test_help_and_version(home):
    assert "--start-daemon" in home.served("--help").stdout
    assert home.served("--version").stdout.split()[0] == "ovd-run"
    assert not home.daemons()


LOOK_AROUND = "import sys; print(sorted(sys.modules), sys.path)"


@pytest.mark.parametrize("path", [None, "", "own", ":own"])
def test_a_python_that_never_imports_torch_sees_no_change(home, path):
    home.write("own/sitecustomize.py", "print('mine ran')")
    plain = home.run(sys.executable, "-c", LOOK_AROUND, env={"PYTHONPATH": path})
    done = home.served(home.ovd_run, sys.executable, "-c", LOOK_AROUND, env={"PYTHONPATH": path})
    assert (done.stdout, done.stderr) == (plain.stdout, "")
    assert done.stdout.count("mine ran") == bool(path)


def test_an_error_in_the_users_sitecustomize_shows_as_usual(home):
    home.write("own/sitecustomize.py", "import absent")
    command, env = (sys.executable, "-c", "print(1)"), {"PYTHONPATH": "own"}
    plain, done = home.run(*command, env=env), home.served(*command, env=env)
    assert (done.stdout, done.stderr) == (plain.stdout, plain.stderr)
    assert "absent" in done.stderr


def test_a_python_without_ovd_gets_it_even_beside_a_folder_of_that_name(home):
    home.write("ovd/detector.py", "")
    code = "import ovd.detector; print(ovd.__file__)"
    done = home.served(sys.executable, "-c", code, env={"PYTHONPATH": None})
    assert Path(done.stdout.strip()) == SITE.parent / "__init__.py"


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"torch.py": "__version__ = '2.9.1+cpu'"}, "it needs PyTorch 2.10 or later"),
        ({"torch.py": "__version__ = '2.11.0'"}, "ImportError"),
        ({"torch.py": "", "ovd.py": "print('ran')"}, "is not a version of ovd"),
    ],
    ids=["old", "unlike-torch", "other-ovd"],
)
def test_a_python_that_ovd_cannot_serve_runs_as_stock(home, files, why):
    for name, text in files.items():
        home.write(name, text)
    code = "import subprocess, sys, torch; subprocess.run([sys.executable, '-c', 'import torch'])"
    done = home.served(sys.executable, "-c", code, env={"PYTHONPATH": None})
    (line,) = done.stderr.splitlines()
    assert (line.startswith(WITHOUT), why in line, done.stdout) == (True, True, "")


def test_an_installation_finds_its_own_package(home):
    prefix = home.folder / "a prefix"
    if not (BUILD / "cmake_install.cmake").exists() or not shutil.which("cmake"):
        pytest.skip("the build tree is not here")
    if built_with_asan():
        pytest.skip("Python cannot load a libovd that has ASan")
    subprocess.run(
        ["cmake", "--install", BUILD, "--prefix", prefix], check=True, capture_output=True
    )
    code = "from ovd import _connection as c; print(c.__file__, c.ensure_daemon(), c.backend())"
    done = home.run(prefix / "bin/ovd-run", sys.executable, "-c", code, env={"PYTHONPATH": None})
    assert done.stdout.startswith(f"{prefix}/share/ovd/python/ovd/_connection.py None ")


def test_idle_stop_waits_for_the_last_client(start_daemon):
    daemon = start_daemon(args=["--idle-stop", "1s"])
    client = daemon.connect()
    stays_true(lambda: daemon.process.poll() is None, "the daemon runs", duration=1.5)
    client.close()
    wait_until(lambda: not daemon.socket.exists(), "the daemon to stop")
    assert daemon.wait() == 0
    assert "--idle-stop" in daemon.log()
