"""A trial finds each of harness.bugs from one ordinary call, and passes the kernel without it."""

from pathlib import Path

import pytest

from harness import both_backends, built_with_cuda
from harness.bugs import BARRIER_BUGS, BUGS, EARLY_AND_RIGHT, EARLY_BUGS, WITH_BARRIERS, Bug
from harness.sanitizers import built_with_asan
from harness.starters import edited_copy

pytestmark = pytest.mark.warm_cache


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return {backend: tmp_path_factory.mktemp(backend) for backend in ("host", "cuda")}


@pytest.fixture
def shared_options(installed, backend):
    args = ["--overrides", installed[backend]]
    return {"args": args, "allow_slower": True, "launch_timeout": "20s"}


@pytest.fixture
def try_out(shared_daemon, installed, backend):
    """Installs the edited kernel under a name, and gives the outcome of its trial."""

    def try_out(name, bug):
        if not (folder := installed[backend] / name).exists():
            edited_copy(bug.base, backend, bug.edits_for(backend), folder)
        shared_daemon.change(use=[name])
        op, *keys = bug.shape.split()
        request = {"shape": {"op": op, "keys": keys}, "wait": True}
        return shared_daemon.connect().call(warm=request).outcome

    return try_out


def assert_denied(outcome, bug):
    assert outcome.served_by == "reference"
    assert outcome.reason in bug.reasons, outcome.detail
    assert outcome.denial
    assert "on trial" in outcome.detail


@both_backends
@pytest.mark.skipif(built_with_asan(), reason="under ASan, test_random_classes.py covers this code")
@pytest.mark.parametrize("shape", sorted({bug.shape for bug in BUGS.values()}))
def test_the_kernel_passes_unedited(try_out, shape):
    name = f"{Path(Bug(shape).base).name}.unedited"
    outcome = try_out(name, Bug(shape))
    assert outcome.served_by == name, outcome.detail


@both_backends
@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_denied(try_out, name):
    assert_denied(try_out(name, BUGS[name]), BUGS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", BARRIER_BUGS)
def test_a_missing_barrier_is_denied(try_out, name):
    assert_denied(try_out(name, BARRIER_BUGS[name]), BARRIER_BUGS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH_BARRIERS)
def test_the_kernel_passes_with_its_barrier(try_out, name):
    outcome = try_out(name, WITH_BARRIERS[name])
    assert outcome.served_by == name, outcome.detail


@pytest.mark.gpu(sm=90)
@pytest.mark.parametrize("name", EARLY_BUGS)
def test_an_early_start_without_a_wait_is_denied(try_out, name):
    assert_denied(try_out(name, EARLY_BUGS[name]), EARLY_BUGS[name])


@pytest.mark.gpu(sm=90)
@pytest.mark.parametrize("name", EARLY_AND_RIGHT)
def test_an_early_start_with_a_wait_passes(try_out, name):
    outcome = try_out(name, EARLY_AND_RIGHT[name])
    assert outcome.served_by == name, outcome.detail


EVERY = BUGS | BARRIER_BUGS | WITH_BARRIERS | EARLY_BUGS | EARLY_AND_RIGHT


@pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")
@pytest.mark.skipif(built_with_asan(), reason="it tests the edits, and not ovd")
@pytest.mark.parametrize("name", EVERY)
def test_the_edits_apply_for_cuda(ovctl, tmp_path, name):
    """It compiles the edits that the host does not share, and one of the kernel with scales."""
    bug = EVERY[name]
    folder = edited_copy(bug.base, "cuda", bug.edits_for("cuda"), tmp_path / name)
    if bug.cuda or name == "scale_a_is_contiguous":
        keys = bug.shape.split()[1:]
        (shape,) = ovctl.json("override", "check", folder, "--arch", "sm_90", *keys)["shapes"]
        assert shape["result"] == "compiled"
