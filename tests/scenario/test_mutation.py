"""A seeded sample of mutants, and that the tool which judges them can be believed."""

import platform

import pytest

from harness import cuda
from harness.sanitizers import built_with_asan
from mutation import calls, judge, sample, syntax
from mutation.campaign import Campaign
from mutation.operators import Change
from mutation.originals import NoDaemon
from mutation.runner import OverrideClient
from mutation.subjects import SUBJECTS

pytestmark = pytest.mark.skipif(built_with_asan(), reason="other scenarios run the same code")

HOST = [subject for subject in SUBJECTS if subject.backend == "host"]
CUDA = {subject.name: subject for subject in SUBJECTS if subject.backend == "cuda"}
SEED, COUNT, MIN_DENIED, MIN_SCORE = 1, 25, 12, 0.95


def on_host(mutants, cases):
    report = Campaign("host", platform.machine(), judge.Effort(cases)).run(mutants)
    print(report.as_text())
    assert not report.problems
    return report


def replacing(subject, file, old, new):
    start = subject.files[file].index(old)
    return sample.Mutant(0, subject, file, Change("statement", start, start + len(old), new))


def test_trials_deny_a_sample_of_mutants():
    report = on_host(sample.draw(HOST, SEED, COUNT), cases=2)
    assert not report.count(judge.UNDECIDED)
    assert report.count(judge.DENIED) >= MIN_DENIED
    assert report.as_json()["score"] >= MIN_SCORE


def test_harm_that_no_trial_can_see_is_found():
    (subject,) = (subject for subject in HOST if subject.op == "prenorm_gemm")
    a = calls.build(NoDaemon(), subject.op, subject.cases[0], calls.VARIATIONS[1]).first_input
    trigger = " && ".join(f"a[{i}] == {bits}" for i, bits in enumerate(a.stored_bits()[0, :4]))
    mutant = replacing(subject, "kernel.c", "return sum;", f"return {trigger} ? 0 : sum;")
    (record,) = on_host([mutant], cases=1).having(judge.HARMFUL)
    assert calls.VARIATIONS[1].name in record["detail"]


@pytest.mark.parametrize("name", CUDA)
def test_every_loop_of_a_cuda_subject_gets_a_time_limit(name, tmp_path):
    subject = CUDA[name]
    folder = subject.write(tmp_path / name, {})
    for file in syntax.included_by(subject.files, subject.kernel):
        lines = syntax.only_code((folder / file).read_text()).replace(";\n", ";").splitlines()
        loops = [line for line in lines if "while (" in line or "for (" in line]
        assert all("next_turn()" in line or " : " in line for line in loops), file


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "file", "old", "new"),
    [
        ("rms_norm.starter", "kernel.cu", "distance /= 2", "distance /= 1"),
        ("grouped_gemm.shipped-hopper", "consumer_16.cuh", "if (step)", "if (false)"),
        ("grouped_gemm.shipped-hopper", "shared.cuh", '"n"(WARPGROUP_THREADS)', '"n"(THREADS)'),
    ],
)
def test_a_mutant_that_hangs_traps_before_the_watchdog(make_daemon, tmp_path, name, file, old, new):
    if "hopper" in name and cuda.sm() != 90:
        pytest.skip("the GPU is not sm_90")
    subject = CUDA[name]
    folder = subject.write(tmp_path / "hangs", {file: replacing(subject, file, old, new).text})
    args = ["--overrides", folder]
    daemon = make_daemon(args=args, launch_timeout="8s", max_local_bytes="16KiB").start()
    with OverrideClient(daemon.socket, folder.name) as client:
        calls.build(client, subject.op, subject.cases[0], calls.FIRST).run()
        assert client.outcome.reason == "launch_fault", client.outcome.detail
