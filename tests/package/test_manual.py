"""The manual pages are well formed, lose nothing of docs/, and keep up with the programs."""

import re

import pytest
import usage
from system import need, run

from harness import BUILD, ROOT

PAGES = {
    "ovd.8": "daemon.md",
    "ovctl.1": "ovctl.md",
    "ovd-run.1": "ovd-run.md",
    "ovd-policy.5": "policy.md",
}


def path_of(page):
    return BUILD / f"share/man/man{page[-1]}" / page


def source_of(page):
    return (ROOT / "docs/reference" / PAGES[page]).read_text()


def text_of(page, width=1000):
    need("lowdown", "mandoc")
    overstruck = run("mandoc", "-Tutf8", f"-Owidth={width}", path_of(page)).stdout
    return re.sub(".\b", "", overstruck)


@pytest.mark.parametrize("page", PAGES)
def test_it_is_well_formed(page):
    text = text_of(page)
    assert run("mandoc", "-Tlint", "-Wwarning", path_of(page)).stdout == ""
    assert not re.findall(r"\]\(|\|---|```", text)


@pytest.mark.parametrize("page", PAGES)
def test_only_examples_are_wider_than_a_terminal(page):
    wide = [line.strip() for line in text_of(page, width=78).splitlines() if len(line) > 80]
    examples = "".join(re.split(r"^```.*", source_of(page), flags=re.MULTILINE)[1::2])
    assert [line for line in wide if line not in examples] == []


@pytest.mark.parametrize("page", PAGES)
def test_every_word_comes_through_in_order(page):
    # Not rendered as they stand: the title, tables' headings, links' targets and fences.
    markup = r"\A.*|^\|.*\n\|---.*|(?<=\])\([^)]+\)|[\w-]+\.md|^```.*"
    wanted = re.findall(r"\w+", re.sub(markup, "", source_of(page), flags=re.MULTILINE).lower())
    rendered = iter(re.findall(r"\w+", text_of(page).lower()))
    assert [word for word in wanted if word not in rendered] == []


@pytest.mark.parametrize("page", PAGES)
def test_every_piece_of_code_comes_through_unchanged(page):
    text = " ".join(text_of(page).split())
    parts = re.split(r"^```.*", source_of(page), flags=re.MULTILINE)
    prose = re.sub(r"^(#.*|\|.*\n\|---.*)", "", "".join(parts[::2]), flags=re.MULTILINE)
    pieces = re.findall(r"`([^`]+)`", prose.replace(r"\|", "|"))
    pieces += "".join(parts[1::2]).splitlines()
    assert len(pieces) > 20
    assert [piece for piece in pieces if " ".join(piece.split()) not in text] == []


def test_every_option_of_the_daemon_has_an_entry():
    tags = re.findall(r"^ +--.*", text_of("ovd.8"), re.MULTILINE)
    entries = set(re.findall(r"--[\w-]+", " ".join(tags)))
    missing = usage.options("ovd") - entries - {"--help", "--version"}
    assert not missing, "add them to the table in docs/reference/daemon.md"


def test_every_command_has_an_entry_with_its_options():
    manual, reference = text_of("ovctl.1").split("COMMAND REFERENCE")
    entries = re.split(r"^   ovctl ", reference, flags=re.MULTILINE)[1:]
    everywhere = usage.options("ovctl")
    assert everywhere <= set(re.findall(r"--[\w-]+", manual))
    for command, entry in zip(usage.commands(), entries, strict=True):
        assert entry.startswith(command)
        listed = set(re.findall(r"^ +(--[\w-]+)", entry, re.MULTILINE))
        assert usage.options("ovctl", command) - everywhere <= listed
