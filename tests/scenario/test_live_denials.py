"""A failure on live data is one that no trial finds again, so only new code lifts its denial."""

import json
import shutil

import pytest

from harness import BUILD, ROOT, both_backends
from harness.leases import enrolled
from harness.rms_norm import RmsNorm
from harness.wire import verdict

pytestmark = pytest.mark.warm_cache

DENIED = ("reference", "wrong_result")


@pytest.fixture
def burnt(make_daemon):
    """Its override has been caught by an audit, and audits are off again."""
    daemon = make_daemon(faulty="live_wrong", audit="100%", first_call="wait")
    daemon.copy_faulty()
    assert run(daemon.start(), magic=True) == DENIED
    daemon.change(audit="0%")
    return daemon


def run(daemon, sizes=(4, 32), **options):
    return verdict(RmsNorm(daemon.connect(), sizes, **options).run())


def edit(daemon, name, change):
    path = daemon.overrides[0] / name
    path.write_text(change(path.read_text() if path.exists() else ""))
    daemon.ovctl("policy", "reload")


def test_edits_that_leave_the_code_alone_lift_nothing(burnt):
    for name, change in [
        ("NOTES.md", lambda _: "see kernel.c"),
        ("rms_norm", lambda _: "a program that was built here"),
        ("plan.h", lambda text: text.replace("!ovd_rows(x)", "ovd_rows(x) > 9999 || !ovd_rows(x)")),
        ("unused.h", lambda _: "int unused;"),
        ("override.yaml", lambda text: text.replace("Gets", "Got") + "priority: 3\n"),
        ("kernel.c", lambda text: f'// do not include "unused.h"\n{text} /* to do */'),
        ("kernel.h", lambda text: text.replace("    ", "\t").replace("\n", "\r\n")),
        ("planner.c", lambda text: "\ufeff" + text.replace(", ", ",")),
    ]:
        edit(burnt, name, change)
        assert run(burnt, (3, 32), magic=True) == run(burnt, magic=True) == DENIED, name
    (denial,) = burnt.restart().ovctl.json("deny", "list")
    assert (run(burnt, magic=True), denial["foreign"]) == (DENIED, None)
    assert (run(burnt, (40, 32)), run(burnt, (4, 64))) == (DENIED, (burnt.faulty, ""))

    burnt.ovctl("deny", "rm", denial["id"])
    assert run(burnt) == (burnt.faulty, "")


@both_backends
def test_a_note_and_a_planners_message_lift_nothing_but_a_new_plan_does(burnt):
    edit(burnt, "NOTES.md", lambda _: "a note")
    edit(burnt, "plan.h", lambda text: text.replace("needs contiguous", "wants contiguous"))
    assert run(burnt.restart(), (3, 32), magic=True) == DENIED
    edit(
        burnt,
        "plan.h",
        lambda text: text.replace(
            "    ovd_define(", "    plan->workspace_bytes = 256;\n    ovd_define("
        ),
    )
    assert run(burnt, (3, 32)) == (burnt.faulty, "")


def test_the_order_and_names_of_includes_and_a_digit_separator_do_not_count(make_daemon):
    daemon = make_daemon(faulty="live_wrong", audit="100%", first_call="wait")
    folder = daemon.copy_faulty()
    kernel = folder / "kernel.c"
    body = kernel.read_text().replace('#include "kernel.h"', "#if 0\nint k = 1'024; // old\n#endif")
    kernel.write_text(f'#include <math.h>\n#include "kernel.h"\n{body}')
    assert run(daemon.start(), magic=True) == DENIED

    (folder / "kernel.h").rename(folder / "rows.h")
    kernel.write_text(f'#include "rows.h"\n#include <math.h>\n{body.replace("old", "new")}')
    daemon.change(audit="0%")
    assert run(daemon, magic=True) == DENIED


def test_a_file_that_a_macro_includes_is_code(make_daemon):
    daemon = make_daemon(faulty="live_wrong", audit="100%", first_call="wait")
    kernel = daemon.copy_faulty() / "kernel.c"
    kernel.write_text(
        '#define ROWS "kernel.h"\n' + kernel.read_text().replace('"kernel.h"', "ROWS")
    )
    assert run(daemon.start(), magic=True) == DENIED
    edit(daemon, "kernel.h", lambda text: text.replace("== 1e6F", "== 2e6F"))
    assert run(daemon, magic=True) == (daemon.faulty, "")


def test_a_lease_from_before_an_edit_is_denied_too(make_daemon):
    daemon = make_daemon(faulty="live_wrong", run="leased", first_call="wait")
    daemon.copy_faulty()
    holder, call = enrolled(daemon.start(), (100, 32))
    lease = holder.ask(call)
    edit(daemon, "NOTES.md", lambda _: "a note")
    daemon.change(audit="100%")
    assert holder.check(call, lease).allowed
    assert run(daemon, magic=True) == DENIED
    assert not holder.check(call, lease).allowed


def test_another_name_lifts_nothing(burnt):
    burnt.change(use="auto")
    edit(burnt, "override.yaml", lambda text: text.replace("live_wrong", "new") + "priority: 900")
    burnt.change(use="new.host")
    assert run(burnt, magic=True) == DENIED


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("kernel.c", "squares / 2", "squares * 1"),
        ("kernel.h", "== 1e6F", "== 2e6F"),
        ("plan.h", "ovd_rows(x), 1)", "ovd_rows(x), 2)"),
        ("plan.h", 'ovd_define(plan, "N"', 'ovd_define(plan, "NEW", 1), ovd_define(plan, "N"'),
    ],
)
def test_a_change_to_the_code_or_the_plan_starts_clean(burnt, name, old, new):
    edit(burnt, name, lambda text: text.replace(old, new))
    assert run(burnt, (3, 32)) == run(burnt) == (burnt.faulty, "")
    assert burnt.ovctl.json("deny", "list")[0]["foreign"] == "another version of the override"
    edit(burnt, name, lambda text: f"/* undone */ {text.replace(new, old)}")
    assert run(burnt, magic=True) == DENIED


def test_an_upgrade_that_changes_the_headers_lifts_nothing(burnt):
    """The upgrade is a copy of ovd with a letter of its built-in header's first comment changed."""
    before = burnt.connect().explain("m=4 n=32 dtype=f32").candidates[0].variant
    burnt.stop()
    header = (ROOT / "kernels/include/ovd_override.h").read_bytes()
    burnt.programs = shutil.copytree(BUILD / "bin", burnt.folder / "upgrade/bin")
    (burnt.folder / "upgrade/share").symlink_to(BUILD / "share")
    program = burnt.programs / "ovd"
    program.write_bytes(program.read_bytes().replace(header, header.replace(b"e", b"E", 1)))

    assert run(burnt.start(), (40, 32)) == run(burnt, magic=True) == DENIED
    assert run(burnt, (4, 64)) == (burnt.faulty, "")
    assert burnt.connect().explain("m=4 n=32 dtype=f32").candidates[0].variant not in ("", before)


def test_it_holds_on_a_node_with_another_compiler(burnt, start_daemon):
    (denial,) = burnt.ovctl.json("deny", "list")
    other = start_daemon(faulty="live_wrong", first_call="wait")
    theirs = denial | {"compiler": "cc 1.0", "variant": "f" * 32, "override_hash": "e" * 32}
    (other.folder / "theirs.txt").write_text(f"denial {json.dumps(theirs)}\n")
    assert other.ovctl.json("import", "theirs.txt")["denials_foreign"] == 0
    assert run(other, (40, 32)) == run(other, magic=True) == DENIED


def test_it_is_exported_and_binds_every_class_on_another_node(burnt, start_daemon):
    burnt.ovctl("export", "ours.txt")
    other = start_daemon(faulty="live_wrong", first_call="wait")
    other.ovctl("import", burnt.folder / "ours.txt")
    assert (run(other, (40, 32)), run(other, (4, 64))) == (DENIED, (other.faulty, ""))


def test_a_wrong_result_that_was_stored_for_one_class_still_binds_it(burnt):
    (denial,) = burnt.ovctl.json("deny", "list")
    burnt.ovctl("deny", "rm", denial["id"])
    (burnt.folder / "old.txt").write_text(f"denial {json.dumps(denial | {'scope': 'class'})}\n")
    burnt.ovctl("import", "old.txt")
    edit(burnt, "NOTES.md", lambda _: "a note")
    assert (run(burnt.restart(), magic=True), run(burnt, (2, 32))) == (DENIED, (burnt.faulty, ""))


@pytest.mark.parametrize("code_is_in", ["the override", "the archive"])
def test_a_denial_as_format_1_had_it_finds_its_code(burnt, code_is_in):
    (denial,) = burnt.ovctl.json("deny", "list")
    burnt.ovctl("deny", "rm", denial["id"])
    old = {key: value for key, value in denial.items() if key not in ("code_hash", "plan_hash")}
    (burnt.folder / "old.txt").write_text(f"denial {json.dumps(old)}\n")
    if code_is_in == "the archive":
        edit(burnt, "NOTES.md", lambda _: "before")
    burnt.ovctl("import", "old.txt")
    if code_is_in == "the archive":
        burnt.restart()
    edit(burnt, "NOTES.md", lambda _: "after")
    assert run(burnt, magic=True) == DENIED
