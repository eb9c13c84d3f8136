"""Trials of tensors that do not fit in memory still run their full size, and check all of it."""

import pytest

from harness import both_backends
from harness.sanitizers import built_with_asan
from harness.wire import verdict

pytestmark = pytest.mark.warm_cache

# An input then has some 20 MiB, and an output a window of 40.
TRIAL_MEMORY = "136MiB"
ROWS = "m=5120 n=4096 dtype=f32"
# For a slow case that takes the daemon through the same code as another, with other numbers.
REPEAT = pytest.mark.skipif(built_with_asan(), reason="under ASan, another case covers this code")


def warm(daemon, op, keys):
    """The explanation, once the shape has its verdict."""
    client = daemon.connect()
    client.socket.settimeout(300)
    return client.call(warm={"shape": {"op": op, "keys": keys.split()}, "wait": True})


def assert_proven_whole(answer, tokens):
    assert answer.outcome.served_by != "reference", answer.outcome.detail
    (proof,) = [each.proof for each in answer.candidates if each.name == answer.outcome.served_by]
    assert proof.tokens[0] == tokens


def with_row_code(daemon, code):
    """Starts it with its faulty override's do_row replaced."""
    (kernel,) = daemon.copy_faulty().glob("kernel.c*")
    signature = "FUNCTION void do_row(const struct job *job, long long row)"
    kernel.write_text(f'#include "kernel.h"\n{signature} {{{code}}}')
    return daemon.start()


@both_backends
@pytest.mark.parametrize(
    ("keys", "tokens", "memory"),
    [
        ("m=4096 n=4096 dtype=f32 layout=sliced", 4096, TRIAL_MEMORY),
        ("m=1 n=20000000 dtype=f32 weight=none", 1, TRIAL_MEMORY),
        ("m=8192 n=4099 in_place=yes", 8192, TRIAL_MEMORY),
        pytest.param("m=8192 n=4096 residual=yes", 8192, "250MiB", marks=REPEAT),
    ],
)
def test_a_right_norm_is_proven_at_its_full_size(start_daemon, keys, tokens, memory):
    daemon = start_daemon(trial_memory=memory, allow_slower=True)
    assert_proven_whole(warm(daemon, "rms_norm", keys), tokens)


@both_backends
@pytest.mark.parametrize(
    ("op", "keys", "tokens"),
    [
        ("grouped_gemm", "form=k groups=9 m=2048 n=1024 k=16 a_layout=column out_dtype=f32", 16),
        ("grouped_gemm", "form=k groups=7 m=2048 n=1024 k=8 a_layout=column accumulate=yes", 8),
        ("grouped_gemm", "form=m groups=96 m=16 n=1024 k=1024 b_layout=column", 16),
        pytest.param(
            "grouped_gemm",
            "form=masked groups=8 m=2048 n=2048 k=8 out_layout=column",
            2048,
            marks=REPEAT,
        ),
        pytest.param("rms_norm_backward", "m=4096 n=4096 dtype=f32", 4096, marks=REPEAT),
        ("prenorm_gemm", "m=16384 n=2 k=4096", 16384),
        pytest.param("prenorm_gemm", "m=262144 n=128 k=8", 262144, marks=REPEAT),
    ],
)
def test_so_are_the_other_ops(make_daemon, backend, op, keys, tokens):
    daemon = make_daemon(trial_memory="160MiB", allow_slower=True, launch_timeout="30s")
    if backend == "host":
        daemon.ovctl("override", "new", "starter", op, "--backend", backend)
        daemon.overrides.append(daemon.folder / "starter")
    assert_proven_whole(warm(daemon.start(), op, keys), tokens)


WRAPPED = "struct job own = *job; own.{0} -= row * N >> 24 << 24; normalise_row(&own, row);"


@both_backends
@pytest.mark.parametrize(
    ("code", "reason", "words"),
    [
        pytest.param(
            "scale_row(job, row, sum_squares(job, row, 0, row == 3000 ? N / 2 : N));",
            "wrong_result",
            f"element {3000 * 4096} of y",
            id="one-row",
        ),
        pytest.param(
            "normalise_row(job, row); if (row == 4000) job->rstd[row] *= 2;",
            "wrong_result",
            "element 4000 of rstd",
            id="one-rstd",
            marks=REPEAT,
        ),
        pytest.param(
            WRAPPED.format("x"), "wrong_result", f"{1 << 24} of y", id="reads-wrap", marks=REPEAT
        ),
        pytest.param(WRAPPED.format("y"), "wrong_result", "of y", id="writes-wrap", marks=REPEAT),
        pytest.param(
            "normalise_row(job, row); if (!row) job->y[job->m * N] = 0;",
            "stray_write",
            f"past the end of y, first at byte {5120 * 4096 * 4} ",
            id="overrun",
        ),
        pytest.param(
            "normalise_row(job, row); if (!row) job->y[-1] = 0;",
            "stray_write",
            "before the start of y",
            id="underrun",
        ),
        pytest.param(
            "normalise_row(job, row); if (!row) ((float *)job->x)[job->m * N - 1] = 0.25F;",
            "stray_write",
            f"to its input x, first at byte {5120 * 4096 * 4 - 4} ",
            id="input",
        ),
    ],
)
def test_a_fault_anywhere_is_caught(make_daemon, code, reason, words):
    daemon = with_row_code(make_daemon(faulty="wrong_row", trial_memory=TRIAL_MEMORY), code)
    outcome = warm(daemon, "rms_norm", ROWS).outcome
    assert verdict(outcome) == ("reference", reason)
    assert "m=5120" in outcome.detail
    assert words in outcome.detail


def with_edits(make_daemon, edits, op="rms_norm_backward"):
    """Starts a daemon whose one override of the op is the starter, with pieces replaced."""
    daemon = make_daemon(trial_memory=TRIAL_MEMORY, allow_slower=True, launch_timeout="30s")
    daemon.ovctl("override", "new", "starter", op, "--backend", "host")
    daemon.overrides.append(daemon.folder / "starter")
    kernel = daemon.folder / "starter/kernel.c"
    for old, new in edits.items():
        assert old in kernel.read_text()
        kernel.write_text(kernel.read_text().replace(old, new))
    return daemon.start()


@pytest.mark.parametrize("m", [9000, *(pytest.param(m, marks=REPEAT) for m in (12000, 16384))])
def test_repeating_inputs_still_have_a_nan_and_an_infinity(make_daemon, m):
    dx = "rstd[row] * (g - u * mean) + added"
    daemon = with_edits(make_daemon, {dx: f"__builtin_fmaxf({dx}, -3e38F)"})
    outcome = warm(daemon, "rms_norm_backward", f"m={m} n=2048 dtype=f32").outcome
    assert verdict(outcome) == ("reference", "wrong_result")


def test_a_sum_that_is_wrong_only_at_full_size_is_caught(make_daemon):
    term = "weight_sums[i] += gradient * u;"
    daemon = with_edits(make_daemon, {term: f"if (row < 8000) {term}"})
    outcome = warm(daemon, "rms_norm_backward", "m=8192 n=2048 dtype=f32").outcome
    assert verdict(outcome) == ("reference", "wrong_result")
    assert "dweight" in outcome.detail


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("sqr_sum[i]", "element 150001 of sqr_sum"),
        pytest.param("out[i * n + j]", f"{150001 * 128} of out", marks=REPEAT),
    ],
)
def test_one_wrong_row_of_a_sliced_prenorm_gemm_is_caught(make_daemon, output, words):
    edits = {f"{output} = ": f"{output} = (i == 150001 ? 1e9F : 0) + "}
    daemon = with_edits(make_daemon, edits, "prenorm_gemm")
    outcome = warm(daemon, "prenorm_gemm", "m=262144 n=128 k=8").outcome
    assert verdict(outcome) == ("reference", "wrong_result")
    assert words in outcome.detail


def test_a_kernel_that_uses_an_output_as_scratch_is_neither_proven_nor_denied(make_daemon):
    loop = "    for (int64_t row = 0; row < rows; row++) {\n        double dot"
    each = "for (int64_t row = 0; row < rows; row++) for (int64_t i = 0; i < n; i++)"
    scratch = "((float *)dx)[row * dx_stride + i]"
    u = "(ovd_load(X_DTYPE, x, row * x_stride + i) * rstd[row])"
    sums = f"""
        {each} {scratch} = ovd_load(DY_DTYPE, dy, row * dy_stride + i) * {u};
        {each} weight_sums[i] += {scratch};
    """
    edits = {"weight_sums[i] += gradient * u;": "", loop: sums + loop}
    answer = warm(with_edits(make_daemon, edits), "rms_norm_backward", "m=8192 n=2048 dtype=f32")
    assert verdict(answer.outcome) == ("reference", "pending")
    assert "reads back an output" in answer.outcome.detail


@pytest.mark.gpu
def test_an_offset_that_wraps_at_32_bits_is_caught_under_the_defaults(make_daemon):
    daemon = with_row_code(make_daemon(faulty="wrong_row"), WRAPPED.format("x").replace("24", "30"))
    outcome = warm(daemon, "rms_norm", "m=300000 n=4096 dtype=f32").outcome
    assert verdict(outcome) == ("reference", "wrong_result")
    assert f"element {1 << 30} of y" in outcome.detail


@pytest.mark.gpu
def test_the_limit_of_gpu_memory_is_named(start_daemon):
    outcome = warm(start_daemon(args=["--gpu-memory", "100MiB"]), "rms_norm", ROWS).outcome
    assert verdict(outcome) == ("reference", "pending")
    assert "--gpu-memory" in outcome.detail
