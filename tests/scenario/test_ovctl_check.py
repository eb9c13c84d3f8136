"""ovctl override check, which needs no daemon."""

import json
import os
import platform
import re

import pytest

from harness import FAULTY, ROOT, both_backends, built_with_cuda, processes
from harness.overrides import flat_copy

CHECK = ("override", "check")
SMALL = ("m=64", "n=64", "dtype=f32")
X, Y = ({"name": name, "dtype": "f32", "sizes": [4, 8]} for name in "xy")


def policy(ovctl, rules=(), **defaults):
    """The options that give a check this policy. Faulty overrides are slow, so it allows that."""
    text = {"version": 1, "defaults": {"allow_slower": True, **defaults}, "rules": list(rules)}
    (ovctl.cwd / "policy.yaml").write_text(json.dumps(text))
    return "--policy", "policy.yaml"


def only_shape(ovctl, *args, **options):
    (shape,) = ovctl.json(*CHECK, *args, **options)["shapes"]
    return shape


@both_backends
def test_the_report_of_a_pass(ovctl, backend):
    ovctl.env["TMPDIR"] = str(ovctl.cwd)
    check = (*CHECK, f"rms_norm.{backend}", "m=100", "n=1024")
    answer = ovctl.json(*check)
    assert (answer["ok"], answer["error"]) == (True, None)
    (shape,) = answer["shapes"]
    proof = shape["proof"]
    assert (shape["result"], proof["tokens"], proof["shrunk"]) == ("passed", [100, 65, 128], False)
    assert proof["bytes"] == (2 * 100 * 1024 + 1024) * 2 + 100 * 4
    assert proof["gb_per_s"] == pytest.approx(proof["bytes"] / proof["kernel_us"] / 1000)
    assert proof["reference_us"] > 0
    assert (answer["kernels"][0]["registers"] > 0) == (backend == "cuda")

    done = ovctl(*check)
    assert re.search(
        r"65 to 128; timed at 100\ntime .* us, .* GB/s\nreference .* us\n", done.stdout
    )
    assert (done.stderr, list(ovctl.cwd.glob("ovd-*"))) == ("", [])
    assert not processes.orphans(set())


def test_with_no_keys_it_takes_the_sample_shapes(ovctl):
    shapes = ovctl.json(*CHECK, "rms_norm.host")["shapes"]
    assert len(shapes) > 1
    assert {shape["result"] for shape in shapes} == {"passed"}


@both_backends
@pytest.mark.parametrize(
    ("name", "keys", "reason", "words"),
    [
        ("unwritten_tail", "m=64 n=67", "wrong_result", "element 64 of y"),
        ("unwritten_rows", "m=100 n=64", "wrong_result", "m=65"),
        ("overrun", "m=64 n=64", "stray_write", "past the end of y"),
        ("stale_workspace", "m=64 n=64", "nondeterministic", "m=64"),
        ("always_spin", "m=64 n=64", "launch_timeout", "after 300ms"),
        ("always_fault", "m=64 n=64", "launch_fault", "m=64"),
    ],
)
def test_a_failed_trial_gives_the_reason_and_the_place(ovctl, backend, name, keys, reason, words):
    # A GPU takes longer than this to report a fault.
    limits = {"launch_timeout": "300ms"} if reason == "launch_timeout" else {}
    args = (*keys.split(), "dtype=f32", *policy(ovctl, **limits))
    done = ovctl("--json", *CHECK, FAULTY / f"{name}.{backend}", *args, status=1)
    (shape,) = json.loads(done.stdout)["shapes"]
    assert (shape["result"], shape["proof"]) == (reason, None)
    assert words in shape["detail"]
    assert f"{name}.{backend} failed with {reason}: {shape['detail']}" in done.stderr


@both_backends
def test_the_shapes_after_a_fault_are_tried_too(ovctl, backend):
    ovctl("override", "new", "mine", "rms_norm", "--backend", backend)
    (kernel,) = ovctl.cwd.glob("mine/kernel.*")
    trap = "__trap" if backend == "cuda" else "__builtin_trap"
    kernel.write_text(
        kernel.read_text().replace("sum += ", f"if (n == 128) {trap}(); else sum += ")
    )
    shapes = ovctl.json(*CHECK, "mine", *policy(ovctl), status=1)["shapes"]
    assert [shape["result"] for shape in shapes] == ["passed", "launch_fault"] + ["passed"] * 6


@both_backends
def test_a_slow_kernel_fails_unless_its_rule_allows_it(ovctl, backend):
    args = (FAULTY / f"slow.{backend}", "m=4", "n=512", "dtype=f32")
    shape = only_shape(ovctl, *args, status=1)
    assert (shape["result"], shape["proof"]["slower"]) == ("slower", True)

    rule = {"name": "mine", "match": {"n": 512}, "use": [f"slow.{backend}"], "allow_slower": True}
    shape = only_shape(ovctl, *args, *policy(ovctl, [rule], allow_slower=False))
    assert (shape["result"], shape["rule"]) == ("passed", "mine")


@both_backends
def test_a_declared_nondeterministic_kernel_needs_the_policys_leave(ovctl, backend):
    folder = flat_copy(FAULTY / f"any_order.{backend}", ovctl.cwd / "mine")
    with open(folder / "override.yaml", "a") as manifest:
        manifest.write("nondeterministic: true\n")
    shape = only_shape(ovctl, folder, *SMALL, *policy(ovctl), status=1)
    assert shape["result"] == "nondeterministic"
    assert "allow_nondeterministic" in shape["detail"]
    ovctl(*CHECK, folder, *SMALL, *policy(ovctl, allow_nondeterministic=True))


def test_the_trial_keeps_to_the_policys_memory(ovctl):
    args = ("rms_norm.host", "m=4096", "n=1024")
    shape = only_shape(ovctl, *args, *policy(ovctl, trial_memory="16MiB"), status=1)
    assert (shape["result"], "does not fit" in shape["detail"]) == ("pending", True)


def test_a_bad_policy_is_named_and_nothing_runs(ovctl):
    for options, words in [
        (policy(ovctl, audit="often"), "policy.yaml:1:"),
        (("--policy", "absent.yaml"), "absent.yaml: No such file"),
    ]:
        answer = ovctl.json(*CHECK, "rms_norm.host", *options, status=1)
        assert (words in answer["error"], answer["shapes"]) == (True, [])


def test_with_arch_nothing_is_launched(ovctl):
    shape = only_shape(ovctl, FAULTY / "always_fault.host", *SMALL, "--arch", platform.machine())
    assert (shape["result"], shape["proof"]) == ("compiled", None)


@pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")
def test_with_arch_no_gpu_is_needed(ovctl):
    ovctl.env["CUDA_VISIBLE_DEVICES"] = ""
    check = (*CHECK, "rms_norm.cuda", "n=1024")
    assert "give --arch" in ovctl(*check, status=1).stderr
    answer = ovctl.json(*check, "--arch", "sm_90")
    assert (answer["ok"], answer["arch"], answer["error"]) == (True, "sm_90", None)
    kernel = answer["kernels"][0]
    assert kernel["shape"] == answer["shapes"][0]["shape"]
    assert (kernel["shape"]["n"], kernel["stack_bytes"], kernel["spill_bytes"]) == (1024, 0, 0)
    assert kernel["registers"] > 0
    text = ovctl(*check, "--arch", "sm_90").stdout
    assert f"{kernel['name']}: {kernel['registers']} registers" in text


def test_it_shows_why_nothing_was_built(ovctl):
    check = (*CHECK, os.path.relpath(FAULTY / "compile_error.host", ovctl.cwd))
    done = ovctl(*check, "dtype=f32", status=1)
    assert "the row does not fit in a tile" in done.stdout.partition("\nEvidence:\n")[2]
    assert "compile_error.host failed with compile_error" in done.stderr
    assert "declined every shape" in ovctl(*check, "dtype=f16", status=1).stderr

    for args in (["nonesuch"], ["rms_norm.host", "--device", "nonesuch"]):
        answer = ovctl.json(*CHECK, *args, status=1)
        assert (answer["ok"], answer["kernels"]) == (False, [])
        assert "nonesuch" in answer["error"]


def test_it_has_a_deadline(ovctl):
    ovctl.env["TMPDIR"] = str(ovctl.cwd)
    check = (*CHECK, FAULTY / "planner_hang.host", "dtype=f32", "m=1")
    assert "no answer within 500ms" in ovctl(*check, "--timeout", "500ms", status=1).stderr


def test_the_manuals_call_works_as_an_editor_may_save_it(ovctl):
    (text,) = re.findall(
        r"^```json\n(.*?)^```", (ROOT / "docs/reference/ovctl.md").read_text(), re.M | re.S
    )
    (ovctl.cwd / "call.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    shape = only_shape(ovctl, "rms_norm.host", "--call", "call.json")
    assert shape["result"] == "passed"
    assert shape["shape"].items() >= {"m": 6, "layout": "sliced", "align": 4}.items()

    done = ovctl(*CHECK, FAULTY / "gemm_empty.host", "--call", "call.json", status=2)
    assert "a call of rms_norm, and gemm_empty.host is for grouped_gemm" in done.stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("{\n  op", "call.json:2:"),
        ("", "call.json:1:"),
        ({"op": "layer_norm"}, "unknown op 'layer_norm'"),
        ({"tensors": {}}, "a list of tensors"),
        ({"tensors": [X]}, "tensor 'y' is missing"),
        ({"tensors": [X, Y, Y]}, "given twice"),
        ({"tensors": [X, Y | {"stride": [8, 1]}]}, "stride"),
        ({"tensors": [X, Y | {"strides": [8]}]}, "tensor 'y': strides"),
        ({"tensors": [X, Y | {"strides": [0, 1]}]}, "overlap"),
        ({"tensors": [X, Y | {"sizes": [1] * 9}]}, "tensor 'y': sizes"),
        ({"tensors": [X, Y | {"sizes": [4, 8.5]}]}, "tensor 'y': sizes"),
        ({"tensors": [X, Y | {"dtype": "f64"}]}, "'f64' is not a dtype"),
        ({"tensors": [X, Y | {"offset": -4}]}, "has offset"),
        ({"scalars": {"eps": "small"}}, "'eps' is not a number"),
        ({"scalars": {"epsilon": 1}}, "no scalar 'epsilon'"),
    ],
)
def test_a_bad_call_file_is_named(ovctl, change, words):
    sound = {"op": "rms_norm", "tensors": [X, Y]}
    text = change if isinstance(change, str) else json.dumps(sound | change)
    (ovctl.cwd / "call.json").write_text(text)
    message = ovctl(*CHECK, "rms_norm.host", "--call", "call.json", status=1).stderr
    assert message.startswith("ovctl: call.json:")
    assert words in message
