"""ovctl warm and ovctl shapes."""

import pytest

from harness import both_backends
from harness.rms_norm import RmsNorm
from harness.terminal import Terminal
from harness.wire import verdict


def listing(daemon, content):
    path = daemon.folder / "shapes.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@both_backends
def test_what_one_daemon_has_seen_warms_another(start_daemon):
    shapes = [
        {"sizes": (5, 256)},
        {"sizes": (100, 1000), "dtype": "bf16", "weight": None, "rstd": False},
        {"sizes": (3, 512), "dtype": "f16", "residual": True, "weight_offset": 0.5},
    ]
    seen = start_daemon()
    for shape in [*shapes, {"sizes": (7, 256)}]:
        RmsNorm(seen.connect(), **shape).run(reference=True)
    text = seen.restart().ovctl("shapes").stdout

    fresh = start_daemon(allow_slower=True)
    answer = fresh.ovctl.json("warm", listing(fresh, text))
    assert (answer["overridden"], answer["reference"], answer["pending"]) == (3, 0, 0)
    client = fresh.restart().connect()
    for shape in shapes:
        assert verdict(RmsNorm(client, **shape).run()) == (fresh.shipped, "")
    assert (client.counters()["compiles"], client.counters()["trials"]) == (0, 0)
    assert fresh.ovctl("shapes").stdout == text


@both_backends
def test_a_bad_kernel_is_denied_ahead_of_any_call(start_daemon):
    daemon = start_daemon(faulty="unwritten_tail")
    path = listing(daemon, "rms_norm m=4 n=64 dtype=f32\nrms_norm m=4 n=66 dtype=f32\n")
    good, bad = daemon.ovctl.json("warm", path)["shapes"]
    assert (good["served_by"], bad["reason"], bad["line"]) == (daemon.faulty, "wrong_result", 2)
    assert [denial.id for denial in daemon.connect().denials()] == [bad["denial"]]
    assert bad["denial"] in daemon.ovctl("warm", path).stdout
    assert daemon.connect().counters()["requests"] == 0


def test_running_out_of_time_is_a_failure(start_daemon):
    daemon = start_daemon(faulty="unroll", compile_timeout="60s")
    path = listing(daemon, "rms_norm m=1 n=32768 dtype=f32")
    assert daemon.ovctl.json("warm", path, "--timeout", "2s", status=1)["pending"] == 1


def test_progress_bar_only_on_a_terminal(daemon):
    path = listing(daemon, "".join(f"rms_norm_backward n={n}\n" for n in range(1, 41)))
    with Terminal(daemon.ovctl, "warm", path) as terminal:
        assert terminal.finish() == 0
        assert f"\r[{'#' * 15:30}] 20/40 shapes" in terminal.shown
    assert not daemon.ovctl("warm", path).stderr


def test_one_device_of_each_model_unless_told(start_daemon):
    daemon = start_daemon(args=["--devices", "0,1"])
    path = listing(daemon, "rms_norm_backward")
    for options, device in (((), "host0"), (("--device", 1), "host1")):
        assert [row["device"] for row in daemon.ovctl.json("warm", path, *options)["shapes"]] == [
            device
        ]


@pytest.mark.parametrize(
    ("line", "key", "values"),
    [
        ("rms_norm_backward m=1..100", "m", [1, 2, 4, 8, 16, 32, 64, 100]),
        ("rms_norm_backward m=..4", "m", [1, 2, 4]),
        ("rms_norm_backward m=0", "m", [0]),
        ("rms_norm_backward m=100,65..256", "m", [100, 256]),
        ("rms_norm_backward m=4096..", "m", [4096]),
        ("rms_norm_backward m=1..100/24", "m", [24, 48, 96]),
        ("rms_norm_backward n=8..64,100", "n", [64, 100]),
        ("rms_norm_backward dtype=f16,f32", "weight", ["f16", "f32"]),
        ("grouped_gemm form=k m=9..64 k=9..64", "k", [16, 32, 64]),
        ("grouped_gemm form=m,n n=9..32", "n", [32, 16, 32]),
    ],
)
def test_a_line_stands_for_each_item_and_each_class_of_a_range(shared_daemon, line, key, values):
    rows = shared_daemon.ovctl.json("warm", listing(shared_daemon, line))["shapes"]
    assert [row["shape"][key] for row in rows] == values


def test_a_list_copied_from_a_narrow_terminal(daemon):
    path = listing(daemon, "# c:\\\ngrouped_gemm m=100 a_layout=column\nprenorm_gemm m=3")
    shapes = [row["shape"] for row in daemon.ovctl.json("warm", path)["shapes"]]
    with Terminal(daemon.ovctl, "shapes", columns=40) as terminal:
        assert terminal.finish() == 0
    lines = terminal.shown.splitlines()
    rows = daemon.ovctl.json("warm", listing(daemon, terminal.shown))["shapes"]
    assert [row["shape"] for row in rows] == shapes
    assert [row["line"] for row in rows] == [2, len(lines)]
    assert len(lines) > 3


def test_explain_lists_the_known_classes_that_its_keys_leave_open(daemon):
    text = (
        "rms_norm_backward m=100,300 n=64 dweight=none\nrms_norm_backward n=32\nprenorm_gemm n=64"
    )
    daemon.ovctl("warm", listing(daemon, text))

    def counts(*keys):
        answer = daemon.ovctl.json("explain", "rms_norm_backward", "n=64", *keys)
        return [row["shape"]["m"] for row in answer["classes"]]

    assert counts() == [300, 100]
    assert counts("m=70") == [70]
    assert counts("m=1..80,500..") == [512, 80]
    assert counts("dweight=bf16") == counts("m=64") == []
    shown = daemon.ovctl("explain", "rms_norm_backward", "n=64").stdout
    assert "m=65..128 n=64 dtype=bf16 dweight=none" in shown
    assert "has met" not in daemon.ovctl("explain", "rms_norm_backward", "n=32").stdout


def test_a_file_as_people_save_it(shared_daemon):
    text = "\ufeff# é\r\n\r\n  RMS_NORM_BACKWARD\tm=3  dtype=torch.float16 # why\r\nprenorm_gemm"
    rows = shared_daemon.ovctl.json("warm", listing(shared_daemon, text))["shapes"]
    assert [(row["line"], row["op"]) for row in rows] == [
        (3, "rms_norm_backward"),
        (4, "prenorm_gemm"),
    ]
    assert rows[0]["shape"]["dtype"] == "f16"
    assert shared_daemon.ovctl.json("warm", listing(shared_daemon, ""))["shapes"] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"rms_nrm m=1", "unknown op 'rms_nrm'"),
        (b"rms_norm rows=1", "no key 'rows'"),
        (b"rms_norm m 1", "'m' is not KEY=VALUE"),
        (b"rms_norm m=9..3", "its start is above its end"),
        (b"rms_norm m=1,,2", "m: '' is not a whole number"),
        (b"rms_norm m=1..4000000000000000000", "2^48"),
        (b"rms_norm m=1..99999 n=" + b"8," * 99 + b"8", "more than 1024 shapes"),
        (b"version 2", "this release reads version 1"),
        ("rms_norm".encode("utf-16"), "save the file as UTF-8"),
        (b"#" * 140000, "limit of 128 KiB"),
    ],
    ids=["op", "key", "pair", "range", "list", "huge", "many", "version", "utf-16", "long"],
)
def test_a_bad_line_is_named_and_nothing_starts(shared_daemon, line, message):
    path = listing(shared_daemon, b"rms_norm n=12345\n" + line)
    error = shared_daemon.ovctl("warm", path, status=1).stderr
    assert error.startswith(f"{path}:2: ")
    assert message in error
    assert "n=12345" not in shared_daemon.ovctl("shapes").stdout


def test_a_huge_file_is_refused_unread(ovctl, tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate((1 << 30) + 1)
    assert "limit of 1 GiB" in ovctl("warm", "huge", status=1).stderr


def test_calls_push_out_old_shapes_and_imports_push_out_none(daemon, client):
    RmsNorm(client, (1, 1)).run(reference=True)
    path = listing(daemon, "".join(f"rms_norm m=1 n={n} dtype=f32\n" for n in range(2, 5002)))
    for added in (4095, 0):
        answer = daemon.ovctl.json("import", path)
        assert (answer["shapes_added"], answer["shapes_skipped"]) == (added, 905)
    RmsNorm(client, (1, 9999)).run(reference=True)
    widths = [row["shape"]["n"] for row in daemon.restart().ovctl.json("shapes")]
    assert widths == [*range(1, 4096), 9999]
    latest = daemon.connect().call(list_activity={}).shapes[:2]
    assert {row.example.split()[1] for row in latest} == {"n=1", "n=9999"}
