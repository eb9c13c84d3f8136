"""rms_norm's options and optional operands, as keys and in trials."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import both_backends
from harness.rms_norm import RmsNorm, exact
from harness.tensor import TOLERANCE, assert_close
from harness.wire import WireError, verdict

OPTIONS = {
    "out_dtype": ("f32", "f32"),
    "weight_offset": ("yes", -0.5),
    "round_before_weight": ("yes", True),
    "bias": ("f32", "f32"),
    "residual": ("yes", True),
}


def starter(ovctl, backend, old, new):
    """Makes the override `mine`, with one piece of the starter's kernel replaced."""
    ovctl("override", "new", "mine", "rms_norm", "--backend", backend)
    (kernel,) = (ovctl.cwd / "mine").glob("kernel.c*")
    assert old in kernel.read_text()
    kernel.write_text(kernel.read_text().replace(old, new))
    return ovctl.cwd / "mine"


@both_backends
def test_each_option_has_a_class_and_a_rule_of_its_own(start_daemon):
    rules = [{"name": key, "match": {key: word}} for key, (word, _) in OPTIONS.items()]
    daemon = start_daemon(rules=rules, first_call="wait")
    client = daemon.connect()
    assert RmsNorm(client, (8, 256), "bf16").run().rule == ""
    for key, (_, value) in OPTIONS.items():
        outcome = RmsNorm(client, (8, 256), "bf16", **{key: value}).run()
        assert (outcome.served_by, outcome.rule) == (daemon.shipped, key)
    assert RmsNorm(client, (8, 256), "bf16", weight_offset=3).run().served_by == daemon.shipped
    assert client.counters()["trials"] == 1 + len(OPTIONS)


@both_backends
@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ("weight_offset=1", 4e-3),
        ("out_dtype=f32 weight_offset=-0.3", 1e-5),
        ("weight=f32 out_dtype=f32 round_before_weight=yes", 8e-3),
        ("dtype=f16 round_before_weight=1 weight_offset=yes layout=sliced", 2e-3),
        ("residual=yes bias=f32 in_place=yes", 4e-3),
        ("residual=yes in_place=residual out_dtype=f32 bias=bf16 layout=sliced align=2", 4e-3),
        ("dtype=f32 in_place=yes n=4097", 1e-5),
    ],
)
def test_keys_run_pass_the_check_and_paste_back(shared_daemon, keys, tolerance):
    ovctl = shared_daemon.ovctl
    answer = ovctl.json("run", "rms_norm", *keys.split(), "--wait", "--check")
    assert answer["served_by"] == shared_daemon.shipped
    assert answer["check"]["error"] <= answer["check"]["tolerance"] == tolerance
    shown = [f"{key}={value}" for key, value in answer["shape"].items()]
    assert ovctl.json("run", "rms_norm", *shown)["shape"] == answer["shape"]


def test_keys_apply_to_a_file(shared_daemon, tmp_path):
    x, weight = np.float16([[1, -2, 3, 0.5]]), np.float16([0, 0.5, -1, 2])
    save_file({"x": x, "weight": weight}, tmp_path / "in")
    files = ("--in", tmp_path / "in", "--out", tmp_path / "out")
    shared_daemon.ovctl("run", "rms_norm", *files, "weight_offset=0.25", "out_dtype=f32")
    y, _ = exact(np.float64(x), weight, weight_offset=0.25)
    assert_close(load_file(tmp_path / "out")["y"], y, TOLERANCE["f32"], "y")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weight": None, "weight_offset": 1}, "'weight_offset' is 1: expected 0, as there is no"),
        ({"weight_offset": float("nan")}, "'weight_offset' is nan: expected a finite number"),
        ({"round_before_weight": 0.5}, "'round_before_weight' is 0.5: expected 0 or 1"),
        ({"out_dtype": "bf16"}, "'y' is bf16.*in its dtype or f32"),
        ({"bias": "f16"}, "'bias' is f16.*one row of x, in its dtype or f32"),
        ({"residual": True, "views": {"residual_out": {"sizes": (2, 128)}}}, "x's dtype and sizes"),
    ],
)
def test_bad_options_are_refused(shared_daemon, options, words):
    call = RmsNorm(shared_daemon.connect(), (4, 64), **options)
    with pytest.raises(WireError, match=f"INVALID.*{words}"):
        call.run()
    assert call.y.untouched()


@pytest.mark.parametrize("missing", ["residual", "residual_out"])
def test_the_residuals_come_as_a_pair(shared_daemon, missing):
    call = RmsNorm(shared_daemon.connect(), (4, 64), residual=True)
    tensors = [tensor for tensor in call.message()["tensors"] if tensor["name"] != missing]
    with pytest.raises(WireError, match=f"INVALID.*'{missing}' is missing: it goes with"):
        call.run(tensors=tensors)


@both_backends
def test_an_override_that_knows_of_no_bias_or_residual_declines_them(start_daemon):
    client = start_daemon(faulty="live_wrong", first_call="wait").connect()
    for name, value in (("bias", "f32"), ("residual", True)):
        outcome = RmsNorm(client, (4, 64), **{name: value}).run()
        assert verdict(outcome) == ("reference", "unsupported")
        assert f"passes '{name}' to no kernel" in outcome.detail
    assert (client.counters()["compiles"], list(client.denials())) == (0, [])


@pytest.mark.parametrize("option", ["weight_offset", "round_before_weight"])
def test_an_override_may_decline_an_option(start_daemon, option):
    client = start_daemon(faulty="live_wrong", first_call="wait").connect()
    assert verdict(RmsNorm(client, (4, 64), **{option: 1}).run()) == ("reference", "unsupported")


@both_backends
@pytest.mark.parametrize("offset", ["1", "1e-30"])
def test_no_offset_hides_a_kernel_that_ignores_it(ovctl, backend, offset):
    starter(ovctl, backend, " + offset", "")
    (ovctl.cwd / "policy.yaml").write_text("version: 1\ndefaults: {allow_slower: true}\n")
    check = ("override", "check", "mine", "--policy", "policy.yaml", "n=256")
    assert ovctl.json(*check)["ok"]
    (shape,) = ovctl.json(*check, f"weight_offset={offset}", status=1)["shapes"]
    assert shape["result"] == "wrong_result"


def test_a_live_replay_has_the_offsets_value(make_daemon, ovctl):
    folder = starter(
        ovctl, "host", "double sum = 0;", "double sum = *(float *)x == 1e6F ? 1e14 : 0;"
    )
    daemon = make_daemon(use=["mine"], audit="100%", allow_slower=True)
    daemon.overrides.append(folder)
    options = {"weight_offset": 0.25, "round_before_weight": True}
    outcome = RmsNorm(daemon.start().connect(), (8, 64), magic=True, **options).run(wait=True)
    daemon.ovctl("deny", "repro", outcome.denial, "bug")
    keys = "rms_norm round_before_weight=yes eps=1e-06 weight_offset=0.25 --wait"
    assert keys in (daemon.folder / "bug/repro.sh").read_text()
