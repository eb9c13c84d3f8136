"""The demo checks each of its own steps, so this checks that it ran them all."""

import subprocess
import sys

from harness import BUILD, ROOT, both_backends
from harness.daemon import private_environment


@both_backends
def test_demo(backend, tmp_path):
    env = {**private_environment(tmp_path), "OVD_BUILD": str(BUILD)}
    if backend == "host":
        env["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(
        [sys.executable, ROOT / "demo/demo.py"],
        env=env,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"rms_norm.{backend}" in done.stdout
    after_restart = done.stdout.rpartition("$ ovctl deny list")[2]
    for reason in ("compile_timeout", "wrong_result", "launch_timeout", "demo.swiglu"):
        assert reason in after_restart
    assert not list(tmp_path.rglob("ovd*")), "the demo wrote to the user's folders"
