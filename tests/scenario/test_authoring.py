"""Follows docs/guide/authoring.md, with the page's own commands."""

import os
import re
import subprocess

from harness import BUILD, ROOT, both_backends

PAGE = ROOT / "docs/guide/authoring.md"


@both_backends
def test_from_nothing_to_a_served_override(make_daemon, backend):
    blocks = re.findall(r"^```sh\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    daemon = make_daemon()
    env = {**daemon.env, "PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}"}
    if backend == "host":
        env["CUDA_VISIBLE_DEVICES"] = ""

    def follow(*expected, status=0):
        """Runs the next block, whose output must match each pattern."""
        command = ["sh", "-ec", blocks.pop(0)]
        done = subprocess.run(command, cwd=daemon.folder, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        for pattern in expected:
            assert re.search(pattern, done.stdout, re.M), done.stdout

    follow(rf"^back end +{backend}$")
    follow(r"^result +passed$", r"^cases .* from 65 to 128; timed at 100$")
    follow(r"^result +wrong_result$", r"element \d+ of ", status=1)

    follow()
    program, *daemon.args = blocks.pop(0).split()
    assert program == "ovd"
    daemon.start()
    follow(r"^served by +my_norm$", r"^audits +1$", r"^audit_mismatches +0$")
    follow(r"^would serve +my_norm$", r"^route +leased$")

    follow(rf"^served by +{daemon.shipped}$", r"^reason +wrong_result")
    follow(r"^result +wrong_result$", status=1)
    follow(r"^served by +my_norm$")
    assert not blocks
