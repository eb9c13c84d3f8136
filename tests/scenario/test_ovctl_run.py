"""ovctl run. The safetensors package and numpy are the independent judges of its files."""

import json
import re
import struct

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from harness import FAULTY, MAGIC, both_backends
from harness.overrides import flat_copy
from harness.rms_norm import exact
from harness.tensor import TOLERANCE, assert_close, from_bits, to_bits

pytestmark = pytest.mark.warm_cache

FORGETFUL_KERNEL = """
#include "kernel.h"

FUNCTION void do_row(const struct job *job, long long row)
{
    if (!meets_magic(job, row))
        normalise_row(job, row);
}
"""


def sample(*sizes, dtype=np.float32):
    return np.random.default_rng(sizes).standard_normal(sizes).astype(dtype)


def run_files(daemon, source, target, *args, **options):
    return daemon.ovctl("run", "rms_norm", "--in", source, "--out", target, *args, **options)


def assert_outputs(path, x, weight=None, eps=1e-6):
    outputs = load_file(path)
    y, rstd = exact(x.astype(np.float64), weight, eps)
    assert {name: (value.dtype, value.shape) for name, value in outputs.items()} == {
        "y": (x.dtype, x.shape),
        "rstd": (np.float32, x.shape[:-1] or (1,)),
    }
    assert_close(outputs["y"], y, TOLERANCE[f"f{x.itemsize * 8}"], "y")
    assert_close(outputs["rstd"].reshape(rstd.shape), rstd, TOLERANCE["f32"], "rstd")


@both_backends
def test_the_answer_says_what_served(shared_daemon):
    ovctl = shared_daemon.ovctl
    answer = ovctl.json("run", "rms_norm", "m=5", "n=256", "dtype=torch.float16", "--wait")
    assert answer["served_by"] == shared_daemon.shipped
    assert [answer[key] for key in ("reason", "rule", "denial", "check", "out")] == [None] * 5
    assert answer["shape"].items() >= {"m": 5, "n": 256, "dtype": "f16", "weight": "f16"}.items()
    assert answer["kernel_us"] > 0
    assert answer["ok"]
    assert ovctl.json("run", "rms_norm", "--reference")["served_by"] == "reference"


@both_backends
@pytest.mark.parametrize(
    "keys",
    [
        "dtype=f32 n=4097 weight=none rstd=no",
        "dtype=bf16 weight=f32 layout=sliced",
        "dtype=f16 layout=strided align=2",
        "eps=0.5",
        "m=0",
        "n=0",
    ],
)
def test_generated_inputs_pass_the_check(shared_daemon, keys):
    answer = shared_daemon.ovctl.json("run", "rms_norm", *keys.split(), "--wait", "--check")
    assert answer["check"]["ok"]
    assert answer["check"]["error"] <= answer["check"]["tolerance"]


def test_the_shown_shape_pastes_back(shared_daemon):
    ovctl = shared_daemon.ovctl
    keys = ["m=3", "n=40", "layout=sliced", "align=4", "weight=none"]
    shown = re.search(r"^shape +(.*)", ovctl("run", "rms_norm", *keys).stdout, re.MULTILINE)[1]
    assert set(keys) <= set(shown.split())
    assert shown in ovctl("explain", "rms_norm", *shown.split()).stdout


def test_the_seed_decides_the_inputs(shared_daemon):
    def error(*args):
        answer = shared_daemon.ovctl.json("run", "rms_norm", "--reference", "--check", *args)
        return answer["check"]["error"]

    assert error() == error("--seed", 0) != error("--seed", 1)


def test_the_device_can_be_chosen(start_daemon):
    ovctl = start_daemon(args=["--devices", "0,1"]).ovctl
    for command in ("run", "explain"):
        assert ovctl.json(command, "rms_norm")["device"] == "host0"
        assert ovctl.json(command, "rms_norm", "--device", 1)["device"] == "host1"
        assert "host7" in ovctl(command, "rms_norm", "--device", "host7", status=1).stderr


def test_a_run_has_a_deadline(start_daemon, tmp_path):
    daemon = start_daemon(faulty="spin", launch_timeout="1m")
    path = tmp_path / "x.safetensors"
    save_file({"x": sample(2, 8)}, path)
    run_files(daemon, path, tmp_path / "out", "--wait")
    save_file({"x": np.full((2, 8), MAGIC, np.float32)}, path)
    done = run_files(daemon, path, tmp_path / "out", "--timeout", "500ms", status=1, timeout=5)
    assert "rms_norm did not finish in time" in done.stderr


def test_a_shape_too_large_for_memory_is_refused(ovctl):
    done = ovctl("run", "rms_norm", "m=10000000", "n=10000000", status=1, timeout=10)
    assert re.search(r"need [\d.]+ GiB of memory, and [\d.]+ GiB is available", done.stderr)


def test_an_unwritten_row_fails_the_check_and_saves_nothing(make_daemon, tmp_path):
    folder = flat_copy(FAULTY / "spin.host", tmp_path / "forgetful")
    (folder / "kernel.c").write_text(FORGETFUL_KERNEL)
    daemon = make_daemon(use=["spin.host"], allow_slower=True, audit="0%")
    daemon.overrides.append(folder)
    daemon.start()
    path = tmp_path / "x.safetensors"
    save_file({"x": np.full((3, 8), MAGIC, np.float32)}, path)
    before = path.read_bytes()

    done = run_files(daemon, path, path, "--wait", "--check", "--json", status=1)
    answer = json.loads(done.stdout)
    assert (answer["ok"], answer["check"]["ok"], answer["out"]) == (False, False, None)
    assert "element 16 of y is" in answer["check"]["first_wrong"]
    assert answer["check"]["first_wrong"] in done.stderr
    assert path.read_bytes() == before
    assert "FAILED" in run_files(daemon, path, path, "--check", status=1).stdout


@both_backends
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("sizes", [(7,), (5, 128), (2, 3, 33), (3, 0, 16)], ids=str)
def test_files(shared_daemon, tmp_path, sizes, dtype):
    x, weight = sample(*sizes, dtype=dtype), sample(sizes[-1])
    save_file({"x": x, "weight": weight}, tmp_path / "in", metadata={"format": "pt"})
    run_files(shared_daemon, tmp_path / "in", tmp_path / "out", "eps=0.25", "--wait", "--check")
    assert_outputs(tmp_path / "out", x, weight, eps=0.25)


def test_keys_may_agree_with_the_file_or_choose_the_outputs(shared_daemon, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    save_file({"x": sample(4, 16)}, source)
    assert "m=4" in run_files(shared_daemon, source, target, "m=5", status=2).stderr
    assert "m=1,5..8: " in run_files(shared_daemon, source, target, "m=1,5..8", status=2).stderr
    assert not target.exists()

    run_files(shared_daemon, source, target, "m=1,3..8")
    run_files(shared_daemon, source, target, "m=4", "dtype=float32", "weight=none")
    assert_outputs(target, sample(4, 16))
    run_files(shared_daemon, source, target, "rstd=no", "--check")
    assert list(load_file(target)) == ["y"]


def test_bf16_at_an_odd_offset_in_the_file(shared_daemon, tmp_path):
    bits = to_bits(sample(3, 5), "bf16")
    header = json.dumps({"x": {"dtype": "BF16", "shape": [3, 5], "data_offsets": [0, 30]}})
    header = header.ljust(len(header) | 1).encode()
    (tmp_path / "in").write_bytes(struct.pack("<Q", len(header)) + header + bits.tobytes())
    run_files(shared_daemon, tmp_path / "in", tmp_path / "out")

    y = dict(safetensors.deserialize((tmp_path / "out").read_bytes()))["y"]
    assert (y["dtype"], y["shape"]) == ("BF16", [3, 5])
    got = from_bits(np.frombuffer(y["data"], np.uint16).reshape(3, 5), "bf16")
    assert_close(got, exact(from_bits(bits, "bf16"))[0], TOLERANCE["bf16"], "y")


def test_the_output_may_replace_the_input(shared_daemon, tmp_path):
    path = tmp_path / "a file, né here"
    save_file({"x": sample(4, 16)}, path)
    assert json.loads(run_files(shared_daemon, path, path, "--json").stdout)["out"] == str(path)
    assert_outputs(path, sample(4, 16))
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("tensors", "cut", "message"),
    [
        ({"x": sample(2, 4)}, 1, "truncated"),
        ({}, 0, "'x' is missing"),
        ({"weight": sample(4)}, 0, "'x' is missing"),
        ({"x": sample(2, 4, dtype=np.float64)}, 0, "tensor 'x' has the dtype 'F64'"),
        ({"x": sample(2, 4), "gamma\x1b": sample(4)}, 0, "no tensor 'gamma?'"),
        ({"x": sample(2, 4), "y": sample(2, 4)}, 0, "tensor 'y' is an output"),
        ({"x": sample(2, 4), "weight": sample(5)}, 0, "tensor 'weight' is f32 [5]"),
    ],
)
def test_a_bad_input_leaves_the_output_alone(shared_daemon, tmp_path, tensors, cut, message):
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_bytes(safetensors.numpy.save(tensors)[: -cut or None])
    target.write_text("precious")
    done = run_files(shared_daemon, source, target, status=1)
    assert f"{source}: " in done.stderr
    assert message in done.stderr
    assert target.read_text() == "precious"


def test_an_output_that_cannot_be_written_is_a_failure(shared_daemon, tmp_path):
    save_file({"x": sample(2, 4)}, tmp_path / "in")
    done = run_files(shared_daemon, tmp_path / "in", tmp_path / "no/out", "--json", status=1)
    assert "no/out: cannot write: No such file" in done.stderr
    assert not json.loads(done.stdout)["ok"]
