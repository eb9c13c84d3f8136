"""An op is one folder: tests/third_op/axpy gets all that the shipped ops get."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import BUILD, MAGIC, ROOT, both_backends, built_with_cuda
from harness.tensor import TOLERANCE, Tensor, assert_close
from harness.wire import WireError, attributes, verdict

FOLDER = ROOT / "tests/third_op"
OVERRIDES = FOLDER / "axpy/overrides"
ALPHA = -1.5


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Laid out as an installation, since ovctl's offline commands run the `ovd` beside it."""
    prefix = tmp_path_factory.mktemp("third_op")
    (prefix / "bin").mkdir()
    (prefix / "share").symlink_to(BUILD / "share")
    for name in ("ovd", "ovctl"):
        shutil.copy(BUILD / f"tests/third_op_{name}", prefix / "bin" / name)
    return prefix / "bin"


@pytest.fixture
def shared_options(programs):
    match = {"op": "axpy", "n": {"multiple_of": 77}, "dtype": "f16", "layout": "strided"}
    return {
        "programs": programs,
        "args": ["--overrides", OVERRIDES],
        # Its overrides do just what its references do.
        "allow_slower": True,
        "rules": [{"name": "narrow", "match": match}],
    }


def send_axpy(client, x, y, **fields):
    scalars = [{"name": "alpha", "value": ALPHA}]
    tensors = [x.message(), y.message()]
    return client.call(run={"op": "axpy", "tensors": tensors, "scalars": scalars, **fields})


def run_axpy(client, n, dtype="f32", strides=(1, 1), magic=False, **fields):
    """One call, checked against numpy. In device memory, a kernel writes to y itself."""
    random = np.random.default_rng(n)
    x = Tensor(client.pooled_buffer, "x", dtype, [n], [strides[0]])
    y = Tensor(client.pooled_buffer, "y", dtype, [n], [strides[1]])
    for tensor in (x, y):
        tensor.store(random.standard_normal(n))
    if magic:
        x.store([MAGIC, *x.values()[1:]])
    want = y.values() + ALPHA * x.values()
    outcome = send_axpy(client, x, y, **fields)
    assert_close(y.values()[:, None], want[:, None], TOLERANCE[dtype], "y")
    assert x.untouched()
    assert y.gaps_untouched()
    return outcome


@both_backends
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_the_reference_serves_over_the_wire(shared_daemon, dtype):
    client = shared_daemon.connect()
    for n, strides in [(0, (1, 1)), (1, (1, 1)), (1000, (1, 1)), (257, (3, 2)), (9, (0, 5))]:
        assert run_axpy(client, n, dtype, strides, reference=True).served_by == "reference"


@pytest.mark.parametrize(
    ("x_sizes", "y_sizes", "y_dtype"),
    [([4], [5], "f32"), ([4], [4], "f16"), ([2, 2], [2, 2], "f32")],
)
def test_the_contract_refuses(shared_daemon, x_sizes, y_sizes, y_dtype):
    client = shared_daemon.connect()
    x = Tensor(client.memfd_buffer, "x", "f32", x_sizes)
    y = Tensor(client.memfd_buffer, "y", y_dtype, y_sizes)
    with pytest.raises(WireError, match=r"ERROR_INVALID: .*expected two vectors"):
        send_axpy(client, x, y)


@both_backends
@pytest.mark.parametrize(
    "keys", ["n=1100000 dtype=f16 layout=contiguous", "n=1001 dtype=bf16 layout=strided"]
)
def test_generated_inputs_pass_the_check(shared_daemon, keys):
    answer = shared_daemon.ovctl.json("run", "axpy", *keys.split(), "alpha=0.3", "--check")
    assert " ".join(f"{key}={value}" for key, value in answer["shape"].items()) == keys
    assert answer["check"]["ok"]
    assert 0 < answer["check"]["error"] <= answer["check"]["tolerance"]


def test_a_wrong_kernel_fails_the_check(start_daemon, programs, tmp_path):
    kernel = shutil.copytree(OVERRIDES / "axpy.host", tmp_path / "wrong") / "kernel.c"
    kernel.write_text(kernel.read_text().replace("i < n", "i < n - (n == 5000)"))
    args = ["--overrides", kernel.parent]
    ovctl = start_daemon(programs=programs, args=args, allow_slower=True, audit="0%").ovctl
    # This proves the class, and its trial does not run 5,000 elements.
    ovctl("run", "axpy", "n=5001", "--wait", "--check")
    answer = ovctl.json("run", "axpy", "n=5000", "--wait", "--check", status=1)
    assert answer["check"]["first_wrong"].startswith("element 4999 of y")


@both_backends
@pytest.mark.parametrize("y", [None, [10, 20, 30]], ids=["from-zero", "from-the-file"])
def test_files(shared_daemon, tmp_path, y):
    tensors = {"x": np.float16([1, 2, 3])} | ({"y": np.float16(y)} if y else {})
    save_file(tensors, tmp_path / "in")
    files = ("--in", tmp_path / "in", "--out", tmp_path / "out")
    shared_daemon.ovctl("run", "axpy", "alpha=2", *files, "--check")
    ((name, got),) = load_file(tmp_path / "out").items()
    assert (name, got.dtype, got.tolist()) == ("y", np.float16, [12, 24, 36] if y else [2, 4, 6])


@both_backends
def test_a_policy_matches_its_attributes(shared_daemon):
    client = shared_daemon.connect()
    call = {"n": 154, "dtype": "f16", "strides": (1, 2)}
    assert run_axpy(client, **call).rule == "narrow"
    for change in ({"n": 155}, {"dtype": "bf16"}, {"strides": (1, 1)}):
        assert run_axpy(client, **call | change).rule == ""


@both_backends
def test_an_override_serves(shared_daemon, backend):
    client = shared_daemon.connect()
    assert verdict(run_axpy(client, 300_001, wait=True)) == (f"axpy.{backend}", "")
    proof = client.explain("n=300001 dtype=f32", "axpy").candidates[0].proof
    assert list(proof.tokens) == [300_001, 2**18 + 1, 2**19]
    assert run_axpy(client, 100, strides=(2, 1), wait=True).served_by == "reference"


@pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")
@pytest.mark.parametrize("folder", ["axpy/overrides/axpy.cuda", "overrides/axpy_spin.cuda"])
def test_overrides_compile_for_the_sample_shapes_without_a_gpu(shared_daemon, folder):
    report = shared_daemon.ovctl.json("override", "check", FOLDER / folder, "--arch", "sm_90")
    assert [shape["result"] for shape in report["shapes"]] == ["compiled", "unsupported"]


@both_backends
def test_its_contract_is_all_that_a_trial_needs(start_daemon, programs, backend):
    args = ["--overrides", FOLDER / f"overrides/axpy_wrong.{backend}"]
    outcome = run_axpy(start_daemon(programs=programs, args=args).connect(), 100, wait=True)
    assert verdict(outcome) == ("reference", "wrong_result")
    assert re.search(r"on trial at n=100: .*element 50 of y", outcome.detail)


@both_backends
def test_a_hang_that_spoils_y_is_followed_by_the_right_answer(start_daemon, programs, backend):
    spin = f"axpy_spin.{backend}"
    args = ["--overrides", FOLDER / "overrides" / spin]
    settings = {"launch_timeout": "500ms", "allow_slower": True, "audit": "0%"}
    daemon = start_daemon(programs=programs, args=args, **settings)
    client = daemon.connect()
    assert verdict(run_axpy(client, 100, strides=(2, 3), wait=True)) == (spin, "")
    first = run_axpy(client, 100, strides=(2, 3), magic=True)
    assert verdict(first) == ("reference", "launch_timeout")

    (denial,) = client.denials()
    assert (denial.id, denial.op, denial.override) == (first.denial, "axpy", spin)
    assert attributes(denial.shape) == {"n": 100, "dtype": "f32", "layout": "strided"}
    # Another size of the same class is turned away, with no second hang.
    assert run_axpy(client, 128, strides=(2, 3), wait=True).denial == denial.id
    assert [later.hits for later in client.denials()] == [denial.hits + 1]


def test_only_these_programs_have_it_and_they_keep_the_shipped_ops(shared_daemon, ovctl):
    assert "unknown op 'axpy'" in ovctl("run", "axpy", status=2).stderr
    answer = shared_daemon.ovctl.json("run", "rms_norm", "--wait", "--check")
    assert answer["served_by"] == shared_daemon.shipped


def test_the_daemon_the_protocol_and_the_library_name_no_op():
    ops = [path.parent.name for path in ROOT.glob("kernels/ops/*/contract.c")]
    assert ops
    any_op = re.compile("|".join([*ops, "axpy"]).replace("_", ".?"), re.IGNORECASE)
    for folder in ("daemon", "proto", "client/lib"):
        files = [path for path in (ROOT / folder).rglob("*") if path.is_file()]
        assert files
        assert [path for path in files if any_op.search(path.read_text(errors="replace"))] == []
