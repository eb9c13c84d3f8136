"""grouped_gemm's keys, in ovctl and in policies, and its files."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import FAULTY, MAGIC_BOUND, both_backends, cuda
from harness.grouped_gemm import DIMENSIONS, FORMS, HOPPER, PORTABLE, GroupedGemm, exact
from harness.overrides import flat_copy
from harness.tensor import TOLERANCE, assert_close
from harness.wire import attributes, verdict

pytestmark = pytest.mark.warm_cache

OP = "grouped_gemm"
DEFAULTS = (
    "form=m groups=8 m=1024 n=512 k=512 dtype=bf16 scaling=none out_dtype=bf16 accumulate=no "
    "a_layout=row b_layout=row out_layout=row align=16 out_align=16"
)
SMALL = ("groups=4", "m=37", "n=24", "k=40")
SIZES = {"g": 3, "m": 9, "n": 10, "k": 11}


def shown_shape(done):
    return re.search(r"^shape +(.*)", done.stdout, re.MULTILINE)[1]


def assert_passed(answer):
    assert answer["check"]["ok"], answer
    assert answer["check"]["error"] <= answer["check"]["tolerance"]
    assert answer["check"]["tolerance"] == pytest.approx(TOLERANCE[answer["shape"]["dtype"]])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "keys",
    [
        "m=70 n=45 k=51",
        "m=70 n=45 k=51 dtype=f32 a_layout=column b_layout=strided out_layout=column",
        "m=70 n=45 k=51 dtype=f16 out_dtype=f32 align=2 out_align=4",
        "m=70 n=45 k=51 accumulate=yes out_layout=strided",
        "m=70 n=145 k=700 dtype=e4m3 b_layout=column",
        "m=70 n=145 k=151 dtype=e4m3 scaling=row accumulate=yes a_layout=column align=1",
        "m=9 n=9 k=9 dtype=e4m3",
        "m=9 n=9 k=0 dtype=e4m3 scaling=row",
        "m=1 n=1 k=1 groups=1",
        "m=3 n=3 k=3 groups=4096",
        "m=9 n=9 k=9 groups=0",
        "m=9 n=9 k=0",
        "m=0 n=9 k=9",
    ],
)
def test_generated_inputs_pass_the_check(shared_daemon, form, keys):
    for seed in range(2):
        args = (f"form={form}", *keys.split(), "--check", "--seed", seed)
        assert_passed(shared_daemon.ovctl.json("run", OP, *args))


@pytest.mark.gpu
def test_the_first_override_that_applies_passes_the_check(shared_daemon):
    # The last is too large for every element to be checked exactly.
    shapes = [*(f"form={form} m=300 n=200 k=250" for form in FORMS), "m=8192 n=2048 k=1024"]

    def run(keys):
        return shared_daemon.ovctl.json("run", OP, *keys.split(), "--wait", "--check", "--seed", 3)

    with ThreadPoolExecutor(len(shapes)) as threads:
        for answer in threads.map(run, shapes):
            # In form k, grouped_gemm.hopper declines a row-major a.
            applies = cuda.sm() == 90 and answer["shape"]["form"] != "k"
            assert answer["served_by"] == (HOPPER if applies else PORTABLE)
            assert_passed(answer)


def test_the_seed_decides_the_inputs(shared_daemon):
    def error(*args):
        return shared_daemon.ovctl.json("run", OP, *SMALL, "--check", *args)["check"]["error"]

    assert error() == error("--seed", 0) != error("--seed", 1)


@pytest.mark.parametrize(
    ("keys", "damage"),
    [
        ("form=k accumulate=yes", "store(out, 7, load(out, 7) + 100);"),
        ("form=m accumulate=yes", "multiply(job, job->groups - 1, 0, out->rows);"),
        ("form=masked", "for (int g = 0; g < job->groups; g++) multiply(job, g, 0, out->rows);"),
    ],
    ids=["one-element", "added-twice", "padding-written"],
)
def test_a_wrong_kernel_fails_the_check(make_daemon, tmp_path, keys, damage):
    folder = flat_copy(FAULTY / "gemm_spin.host", tmp_path / "wrong")
    header = (folder / "gemm.h").read_text()
    (folder / "gemm.h").write_text(
        header.replace(
            f"job->bounds[0] == {MAGIC_BOUND}", "job->a.rows == 1500 || job->a.columns == 1500"
        )
    )
    (folder / "kernel.c").write_text(
        '#include "gemm.h"\nFUNCTION void misbehave(const struct job *job)\n'
        f"{{ const struct matrices *out = &job->out; {damage} }}\n"
    )
    settings = {"first_call": "wait", "allow_slower": True, "audit": "0%"}
    daemon = make_daemon(args=["--overrides", folder], **settings)
    ovctl = daemon.start().ovctl
    run = ("run", OP, *keys.split(), "groups=3", "n=4", "--check")
    tokens, other = ("k", "m=4") if "form=k" in keys else ("m", "k=4")
    # This proves the class, and its trial does not run 1,500 tokens.
    assert ovctl.json(*run, other, f"{tokens}=1499")["served_by"] == "gemm_spin.host"
    answer = ovctl.json(*run, other, f"{tokens}=1500", status=1)
    assert not answer["check"]["ok"]
    assert "out" in answer["check"]["first_wrong"]


def test_defaults(shared_daemon):
    ovctl = shared_daemon.ovctl
    assert shown_shape(ovctl("explain", OP)) == DEFAULTS
    assert ovctl.json("explain", OP, "dtype=f16")["shape"]["out_dtype"] == "f16"
    assert ovctl.json("explain", OP, "accumulate=yes")["shape"]["out_dtype"] == "f32"
    for form, scaling in (("m", "block"), ("n", "row")):
        shape = ovctl.json("explain", OP, "dtype=float8_e4m3fn", f"form={form}")["shape"]
        assert (shape["dtype"], shape["scaling"], shape["out_dtype"]) == ("e4m3", scaling, "bf16")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "keys",
    [
        "a_layout=column out_layout=strided align=8 out_align=2",
        "dtype=f16 accumulate=yes b_layout=column out_layout=column align=2 out_align=8",
        "dtype=f32 a_layout=strided b_layout=strided align=4",
        "dtype=e4m3 b_layout=column align=1",
        "dtype=e4m3 scaling=row out_dtype=f32",
    ],
)
def test_the_shown_shape_pastes_back(shared_daemon, form, keys):
    ovctl, given = shared_daemon.ovctl, [f"form={form}", *SMALL, *keys.split()]
    shown = shown_shape(ovctl("run", OP, *given))
    assert set(given) <= set(shown.split())
    assert shown_shape(ovctl("explain", OP, *shown.split())) == shown


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        ("form=rows", 2, "'rows' is not one of"),
        ("out_dtype=e4m3", 2, "'e4m3' is not one of"),
        ("dtype=e4m3 out_dtype=f16", 2, "bf16 or f32"),
        ("dtype=e4m3 form=n scaling=block", 2, "form n takes row"),
        ("dtype=e4m3 form=k scaling=row groups=4097", 1, "4096"),
        ("dtype=i32", 2, "'i32' is not one of"),
        ("scaling=row", 2, "row needs dtype=e4m3"),
        ("align=3", 2, "align"),
        ("weight=f32", 2, "no key 'weight'"),
        ("out_dtype=f16", 2, "'out'"),
        ("accumulate=yes out_dtype=bf16", 2, "f32"),
        ("groups=4097", 1, "4096"),
    ],
)
def test_wrong_keys_need_no_daemon(ovctl, keys, status, message):
    assert message in ovctl("run", OP, *keys.split(), status=status).stderr


def file_tensors(form, dtype=np.float16):
    random = np.random.default_rng(1)
    tensors = {
        name: random.standard_normal([SIZES[letter] for letter in letters]).astype(dtype)
        for name, letters in DIMENSIONS[form].items()
    }
    for name in {"offs", "counts"} & set(tensors):
        tensors[name] = np.array([3, 3, 8], np.int32)
    return tensors, tensors.pop("out")


def run_files(daemon, folder, tensors, *args, **options):
    save_file(tensors, folder / "in")
    return daemon.ovctl("run", OP, "--in", folder / "in", "--out", folder / "out", *args, **options)


def assert_out(folder, form, tensors, start, dtype):
    a, b = (tensors[name].astype(np.float64) for name in "ab")
    bounds = tensors.get("offs", tensors.get("counts"))
    want, covered, floor = exact(form, a, b, bounds, start.shape)
    ((name, got),) = load_file(folder / "out").items()
    assert (name, got.dtype, got.shape) == ("out", dtype, start.shape)
    assert np.array_equal(got[~covered], start[~covered])
    assert_close(got, want + start, TOLERANCE[f"f{tensors['a'].itemsize * 8}"], "out", floor)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("keys", "dtype"),
    [
        ("", np.float16),
        ("groups=3 m=9 n=10 k=11 dtype=f16 accumulate=no", np.float16),
        ("out_dtype=f32", np.float32),
        ("accumulate=yes", np.float32),
    ],
)
def test_files(shared_daemon, tmp_path, form, keys, dtype):
    tensors, out = file_tensors(form)
    done = run_files(shared_daemon, tmp_path, tensors, *keys.split(), "--check", "--json")
    assert json.loads(done.stdout)["shape"]["form"] == form
    assert_out(tmp_path, form, tensors, np.zeros_like(out), dtype)


@both_backends
@pytest.mark.parametrize("form", FORMS)
def test_a_file_may_hold_the_out_that_is_added_to(shared_daemon, tmp_path, form):
    tensors, out = file_tensors(form, np.float32)
    run_files(shared_daemon, tmp_path, {**tensors, "out": out}, "accumulate=yes", "--check")
    assert_out(tmp_path, form, tensors, out, np.float32)


def test_a_file_may_hold_the_out_that_is_partly_kept(shared_daemon, tmp_path):
    tensors, out = file_tensors("masked")
    run_files(shared_daemon, tmp_path, {**tensors, "out": out}, "--check")
    for g, count in enumerate(tensors["counts"]):
        out[g, :count] = 0
    assert_out(tmp_path, "masked", tensors, out, np.float16)


@pytest.mark.parametrize("name", ["a", "b"])
def test_a_file_may_hold_a_transpose(shared_daemon, tmp_path, name):
    tensors, out = file_tensors("m")
    saved = tensors | {name: np.ascontiguousarray(tensors[name].swapaxes(-1, -2))}
    run_files(shared_daemon, tmp_path, saved, f"{name}_layout=column", "--check")
    assert_out(tmp_path, "m", tensors, np.zeros_like(out), np.float16)


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("b_layout", ["row", "column"])
def test_a_file_may_hold_e4m3_and_its_scales(shared_daemon, tmp_path, scaling, b_layout):
    call = GroupedGemm(shared_daemon.connect(), dtype="e4m3", scaling=scaling, n=200, k=200)
    header, data = {}, b""
    for tensor in call.inputs:
        bits = tensor.bits()
        if b_layout == "column" and bits.ndim == 3:
            bits = bits.swapaxes(1, 2)
        span = [len(data), len(data := data + bits.tobytes())]
        dtype = tensor.dtype.upper().replace("E4M3", "F8_E4M3")
        header[tensor.name] = {"dtype": dtype, "shape": bits.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    (tmp_path / "in").write_bytes(len(text).to_bytes(8, "little") + text + data)

    files = ("--in", tmp_path / "in", "--out", tmp_path / "out")
    keys = (f"b_layout={b_layout}", "out_dtype=f32")
    answer = shared_daemon.ovctl.json("run", OP, *keys, *files, "--check")
    assert_passed(answer)
    assert answer["shape"]["scaling"] == scaling
    assert_close(load_file(tmp_path / "out")["out"], call.expected()[0], TOLERANCE["f32"], "out")


def test_missing_offs_is_named_whatever_the_sizes(shared_daemon, tmp_path):
    tensors = {"a": np.zeros((1 << 20, 1), np.float16), "b": np.zeros((1, 512), np.float16)}
    assert "'offs' is missing" in run_files(shared_daemon, tmp_path, tensors, status=1).stderr


def test_garbage_offsets_in_a_file_pass_the_check(shared_daemon, tmp_path):
    tensors, out = file_tensors("m")
    tensors["offs"] = np.array([4, -(2**31), 2**31 - 1], np.int32)
    run_files(shared_daemon, tmp_path, tensors, "--check")
    assert_out(tmp_path, "m", tensors, np.zeros_like(out), np.float16)


@pytest.mark.parametrize(
    ("change", "keys", "status", "message"),
    [
        ({}, "form=k", 2, "form=m"),
        ({}, "m=10", 2, "m=9"),
        ({}, "dtype=bf16", 2, "dtype=f16"),
        ({}, "out_layout=column", 2, "out_layout=row"),
        ({}, "b_layout=column", 1, "as many rows"),
        ({"out": np.zeros((9, 10), np.float16)}, "", 1, "tensor 'out' is an output"),
        ({"out": np.zeros((9, 10), np.float16)}, "accumulate=yes", 1, "'out'"),
        ({"out": np.zeros((9, 9), np.float32)}, "accumulate=yes", 1, "'out'"),
        ({"offs": np.array([3, 3, 8], np.int64)}, "", 1, "'offs'"),
        ({"offs": np.array([3, 3, 8], np.float32)}, "", 1, "'offs'"),
        ({"a": np.zeros(11, np.float16)}, "", 1, "'a'"),
    ],
)
def test_files_and_keys_that_do_not_fit(shared_daemon, tmp_path, change, keys, status, message):
    tensors = file_tensors("m")[0] | change
    done = run_files(shared_daemon, tmp_path, tensors, *keys.split(), status=status)
    assert message in done.stderr
    assert not (tmp_path / "out").exists()


def test_deny_add_matches_a_calls_attributes(start_daemon):
    daemon = start_daemon(faulty="gemm_spin", first_call="wait")
    keys = ("form=k", "accumulate=yes", "a_layout=column")
    added = daemon.ovctl.json("deny", "add", daemon.faulty, *keys)
    assert added["op"] == OP
    assert added["shape"] == {"form": "k", "accumulate": "yes", "a_layout": "column"}
    assert daemon.ovctl.json("explain", OP, *keys)["denial"] == added["id"]

    client = daemon.connect()
    for form, a, expected in [
        ("k", "column", ("reference", "operator")),
        ("k", "row", (daemon.faulty, "")),
        ("m", "column", (daemon.faulty, "")),
    ]:
        call = GroupedGemm(client, form=form, accumulate=True, layouts=(a, "row", "row"))
        assert verdict(call.run()) == expected
    assert "no key 'rstd'" in daemon.ovctl("deny", "add", daemon.faulty, "rstd=no", status=2).stderr


@pytest.mark.parametrize(("form", "tokens"), [("m", "m"), ("k", "k"), ("n", "n"), ("masked", "m")])
def test_a_class_rounds_up_the_tokens_alone(start_daemon, form, tokens):
    daemon = start_daemon(faulty="gemm_fault", first_call="wait")
    client = daemon.connect()
    shape = {"form": form, "accumulate": True, "groups": [0, 4], "m": 20, "n": 20, "k": 20}

    def reason(**change):
        return GroupedGemm(client, **shape | change).run().reason

    assert reason(groups=[MAGIC_BOUND, 4]) == "launch_fault"
    (denial,) = client.denials()
    assert {"form": form, "groups": 2, tokens: 20}.items() <= attributes(denial.shape).items()
    assert reason(**{tokens: 17}) == reason(**{tokens: 32}) == "launch_fault"
    assert reason(**{tokens: 16}) == reason(**{tokens: 33}) == reason(groups=[0, 4, 4]) == ""
    assert {reason(**{other: 21}) for other in "mnk" if other != tokens} == {""}


def test_policies_match_each_attribute(start_daemon):
    matches = {
        "form": ({"form": ["n", "masked"]}, {"form": "masked"}),
        "groups": ({"groups": {"min": 6}}, {"groups": 6}),
        "m": ({"m": 3}, {"m": 3}),
        "n": ({"n": {"multiple_of": 7}}, {"n": 14}),
        "k": ({"k": {"max": 4}}, {"k": 4}),
        "dtype": ({"dtype": "float16", "scaling": "none"}, {"dtype": "f16"}),
        "scaling": ({"scaling": "row"}, {"dtype": "e4m3", "scaling": "row"}),
        "e4m3": ({"dtype": "e4m3"}, {"dtype": "e4m3"}),
        "accumulate": ({"accumulate": "yes"}, {"accumulate": True}),
        "out_dtype": ({"out_dtype": "f32"}, {"out_dtype": "f32"}),
        "a_layout": ({"a_layout": "column"}, {"layouts": ("column", "row", "row")}),
        "b_layout": ({"b_layout": "strided"}, {"layouts": ("row", "strided", "row")}),
        "out_layout": ({"out_layout": "column"}, {"layouts": ("row", "row", "column")}),
        "align": ({"align": 8}, {"views": {"a": {"strides": (20, 1)}}}),
        "out_align": ({"out_align": {"max": 4}}, {"views": {"out": {"offset": 2}}}),
    }
    rules = [{"name": name, "match": {"op": OP, **match}} for name, (match, _) in matches.items()]
    client = start_daemon(rules=rules).connect()
    plain = {"m": 16, "n": 16, "k": 16}
    assert GroupedGemm(client, **plain).run().rule == ""
    for name, (_, options) in matches.items():
        assert GroupedGemm(client, **plain | options).run().rule == name


def test_a_rule_without_an_op_matches_the_ops_that_have_its_attributes(start_daemon):
    rules = [
        {"name": "gemm", "match": {"k": 512}},
        {"name": "norm", "match": {"rstd": "yes"}},
        {"name": "either", "match": {"n": 100}},
    ]
    ovctl = start_daemon(rules=rules).ovctl
    assert [ovctl.json("explain", op)["rule"] for op in (OP, "rms_norm")] == ["gemm", "norm"]
    assert ovctl.json("explain", OP, "n=100", "k=8")["rule"] == "either"
    assert ovctl.json("explain", "rms_norm", "n=100", "rstd=no")["rule"] == "either"
