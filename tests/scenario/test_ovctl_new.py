"""ovctl override new, and the starters that it writes."""

import shutil
import subprocess

import pytest

from harness import BUILD, both_backends
from harness.ovctl import Ovctl

NEW_ON_HOST = ("override", "new", "--backend", "host")
AWKWARD = [
    "rms_norm m=1 n=8 weight=none",
    "rms_norm m=333 n=2056 dtype=f16 layout=sliced eps=1e-3",
    "rms_norm m=3 n=32768 dtype=f32 rstd=no",
    "rms_norm m=5 n=264 dtype=f16 out_dtype=f32 weight_offset=-0.3 round_before_weight=yes",
    "rms_norm m=7 n=520 bias=f32 residual=yes layout=sliced in_place=yes",
    "rms_norm_backward m=1 n=8 weight=none dbias=f32",
    "rms_norm_backward m=333 n=2056 dtype=f16 layout=sliced dresidual=yes weight_offset=-0.3",
    "rms_norm_backward m=3 n=32768 dy_dtype=f32 dx=no dweight=f32",
    "grouped_gemm form=m groups=40 m=70 n=65 k=33 a_layout=column out_layout=strided align=2",
    "grouped_gemm form=k groups=5 m=65 n=7 k=300 dtype=f16 b_layout=column",
    "grouped_gemm form=n groups=3 m=1 n=130 k=95 accumulate=yes out_layout=column",
    "grouped_gemm form=masked groups=3 m=70 n=9 k=64 accumulate=yes b_layout=strided",
    "prenorm_gemm m=1 n=1 k=8",
    "prenorm_gemm m=67 n=21 k=1048 layout=sliced",
]


@both_backends
@pytest.mark.parametrize("op", ["rms_norm", "rms_norm_backward", "grouped_gemm", "prenorm_gemm"])
def test_a_starter_passes_its_trial_on_every_sample_shape_but_e4m3(ovctl, backend, op):
    ovctl("override", "new", "mine", op, "--backend", backend)
    shapes = ovctl.json("override", "check", "mine")["shapes"]
    assert len(shapes) > 1
    for shape in shapes:
        declines = shape["shape"].get("dtype") == "e4m3"
        assert shape["result"] == ("unsupported" if declines else "passed")


@both_backends
@pytest.mark.parametrize("line", AWKWARD)
def test_a_starter_is_right_for_awkward_shapes(ovctl, backend, line):
    op, *keys = line.split()
    ovctl("override", "new", "mine", op, "--backend", backend)
    (ovctl.cwd / "policy.yaml").write_text("version: 1\ndefaults: {allow_slower: true}\n")
    (shape,) = ovctl.json("override", "check", "mine", *keys, "--policy", "policy.yaml")["shapes"]
    assert shape["result"] == "passed"


@both_backends
def test_the_default_back_end_is_the_machines_and_it_outranks_the_shipped(ovctl, backend):
    if backend == "host":
        ovctl.env["CUDA_VISIBLE_DEVICES"] = ""
    made = ovctl.json("override", "new", "null", "RMS_NORM")
    assert (made["name"], made["op"], made["backend"]) == ("null", "rms_norm", backend)
    assert made.pop("files") == sorted(path.name for path in (ovctl.cwd / "null").iterdir())
    first, second, *_ = ovctl.json("override", "list", "--overrides", "null")
    assert first == made
    assert first["priority"] > second["priority"]


def test_it_never_overwrites(ovctl, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/kernel.c").write_text("mine")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")
    before = sorted(tmp_path.rglob("*"))
    for name in ("folder", "file", "link"):
        assert "already there" in ovctl(*NEW_ON_HOST, name, "rms_norm", status=1).stderr
    assert sorted(tmp_path.rglob("*")) == before
    assert (tmp_path / "folder/kernel.c").read_text() == (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize(
    "name", ["a b", "sub/x", ".x", 'x"\npriority: 1', "x\\x41", "x" * 200, "auto", "rms_norm.host"]
)
def test_a_bad_name_makes_nothing(ovctl, tmp_path, name):
    (tmp_path / "sub").mkdir()
    assert "ovctl: name: '" in ovctl(*NEW_ON_HOST, name, "rms_norm", status=2).stderr
    assert list(tmp_path.rglob("*")) == [tmp_path / "sub"]


@pytest.mark.skipif(not shutil.which("cmake"), reason="no cmake")
def test_an_installation_that_was_moved_has_its_starters(ovctl, tmp_path):
    subprocess.run(["cmake", "--install", BUILD, "--prefix", tmp_path / "first"], check=True)
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    moved = Ovctl(ovctl.env, tmp_path, prefix / "bin")
    moved("override", "new", "mine", "grouped_gemm", "--backend", "host")
    assert moved.json("override", "check", "mine", "m=64", "n=64", "k=64")["ok"]

    shutil.rmtree(prefix / "share/ovd/starters/grouped_gemm")
    done = moved("override", "new", "other", "grouped_gemm", "--backend", "cuda", status=1)
    assert "grouped_gemm has no starter for the cuda back end" in done.stderr
    assert not (tmp_path / "other").exists()
