"""The example in docs/overrides.md, taken from the page itself."""

import re
from pathlib import Path

import pytest

from harness import built_with_cuda

PAGE = Path(__file__).parents[2] / "docs/overrides.md"
KEYS = ("dtype=f32", "weight=none")


@pytest.fixture
def example(tmp_path):
    files = re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    assert len(files) == 3
    for name, text in files:
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")
def test_example_compiles_without_a_gpu(ovctl, example):
    report = ovctl.json("override", "check", example, "--arch", "sm_90", *KEYS)
    assert report["ok"]
    assert [kernel["name"] for kernel in report["kernels"]] == ["rms_norm"]


@pytest.mark.gpu
def test_example_serves(start_daemon, example):
    daemon = start_daemon(args=["--overrides", example])
    answer = daemon.ovctl.json("run", "rms_norm", *KEYS, "--wait", "--check")
    assert answer["served_by"] == "rms_norm.warp"
