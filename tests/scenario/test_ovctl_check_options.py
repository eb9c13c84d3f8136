"""ovctl override check: sweeps, seeds, given data, and the comparison with installed overrides."""

import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import FAULTY, MAGIC, both_backends
from harness.authoring import SHAPE, allow_slower, edit, starter

CHECK = ("override", "check")
SMALL = (*SHAPE, "dtype=f32")
DECLINING = FAULTY / "wrong_row.host"  # it takes only f32


def declined_shapes(ovctl, *keys):
    shapes = ovctl.json(*CHECK, DECLINING, *keys, status=1)["shapes"]
    return [tuple(shape["shape"][key] for key in ("m", "n", "dtype")) for shape in shapes]


def test_a_sweep_has_each_item_and_each_class(ovctl):
    assert sorted(declined_shapes(ovctl, "m=3..20", "n=8,64", "dtype=bf16,f16")) == [
        (m, n, dtype) for m in (4, 8, 16, 20) for n in (8, 64) for dtype in ("bf16", "f16")
    ]
    assert declined_shapes(ovctl, "m=100,65..128", "n=8") == [(100, 8, "bf16")]


def test_too_large_a_sweep_is_refused_before_any_shape(ovctl):
    widths = ",".join(map(str, range(1, 100)))
    answer = ovctl.json(*CHECK, "rms_norm.host", "m=1..4096", f"n={widths}", status=1)
    assert ("more than 1024 shapes" in answer["error"], answer["shapes"]) == (True, [])


def test_a_sweep_keeps_its_scalars_and_prints_each_result_as_it_comes(ovctl):
    folder = starter(ovctl, backend="host")
    plan = "ovd_define(plan,"
    stall = 'if (ovd_rows(&x->layout) == 2) for (;;) __asm__ volatile("");'
    tell = 'ovd_decline(plan, "eps is %g", ovd_scalar(problem, "eps"));'
    edit(folder / "planner.c", (plan, stall + tell + plan))
    command = [ovctl.programs / "ovctl", *CHECK, folder, "m=1,2", "n=64", "eps=0.25"]
    ovctl.env["TMPDIR"] = str(ovctl.cwd)
    with subprocess.Popen(command, env=ovctl.env, stdout=subprocess.PIPE, bufsize=0) as process:
        text = b""
        while b"detail" not in text and (more := process.stdout.read(1 << 16)):
            text += more
        process.terminate()
    assert b"eps is 0.25" in text
    assert b"m=2" not in text


@both_backends
def test_the_seed_chooses_the_data(ovctl, backend):
    def check(*seed):
        report = ovctl.json(*CHECK, FAULTY / f"wrong_row.{backend}", *SMALL, *seed, status=1)
        return report["seed"], report["shapes"][0]["detail"]

    default, seven = check(), check("--seed", 7)
    assert (default[0], seven[0]) == (0, 7)
    assert default[1] != seven[1]
    assert check("--seed", 7) == seven


@both_backends
def test_given_data_is_audited_after_the_trial(ovctl, backend):
    x = np.random.default_rng(0).standard_normal((2, 3, 64)).astype(np.float32)
    check = (*CHECK, FAULTY / f"live_wrong.{backend}", "--in", "x", *allow_slower(ovctl))
    save_file({"x": x}, ovctl.cwd / "x")
    (shape,) = ovctl.json(*check, "in_place=yes")["shapes"]
    assert (shape["result"], shape["audited"]) == ("passed", True)
    assert shape["shape"].items() >= {"m": 6, "weight": "none", "in_place": "yes"}.items()
    assert "they have n=64" in ovctl(*check, "n=32", status=2).stderr

    x[0, 0, 0] = MAGIC
    save_file({"x": x}, ovctl.cwd / "x")
    (shape,) = ovctl.json(*check, status=1)["shapes"]
    assert (shape["result"], shape["audited"]) == ("wrong_result", False)
    assert "on the given data" in shape["detail"]


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (("--in", "absent"), 1, "absent: No such file"),
        (("--in", "x", "--call", "call.json"), 2, "not with --in"),
        (("--seed", "many"), 2, "--seed: 'many'"),
        (("m=9..4",), 2, "its start is above its end"),
    ],
)
def test_bad_input_is_named(ovctl, args, status, words):
    assert words in ovctl(*CHECK, "rms_norm.host", *args, status=status).stderr


@both_backends
def test_it_is_timed_against_the_fastest_installed_override(ovctl, backend):
    folder = starter(ovctl, backend=backend)
    others = [FAULTY / f"{name}.{backend}" for name in ("slow", "wrong_row", "gemm_empty")]
    installed = [word for path in (folder, *others) for word in ("--overrides", path)]
    check = (*CHECK, "mine", "m=2", "n=1024", "dtype=f32", *allow_slower(ovctl))
    (shape,) = ovctl.json(*check, *installed)["shapes"]
    assert shape["best_installed"]["name"] == f"rms_norm.{backend}"
    assert shape["best_installed"]["kernel_us"] > 0
    assert f" us for rms_norm.{backend}; " in ovctl(*check).stdout


def test_an_override_is_not_timed_against_itself(ovctl):
    (shape,) = ovctl.json(*CHECK, "rms_norm.host", *SMALL, *allow_slower(ovctl))["shapes"]
    assert (shape["result"], shape["best_installed"]) == ("passed", None)
