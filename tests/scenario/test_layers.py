"""The source keeps to the layers that docs/internals/design.md gives, and has no cycles."""

import graphlib
import json
import re
import shlex
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

from harness import BUILD, ROOT
from harness.sanitizers import built_with_asan

PAGE = (ROOT / "docs/internals/design.md").read_text()
SOURCE_FOLDERS = ("base", "proto", "kernels", "daemon", "client")


def read_layers():
    """The page's table of folders, as {folder: the folders that it may use directly}."""
    rows = re.findall(
        r"^\| `([\w/]+)` \|.*\|(.*)\|$", PAGE.split("\n## The tree\n")[1].split("\n## ")[0], re.M
    )
    return {folder: re.findall(r"`([\w/]+)`", uses) for folder, uses in rows}


LAYERS = read_layers()


def layer_of(path):
    """The deepest folder of the table that holds the file. The table can name one file too."""
    candidates = (Path(path).with_suffix(""), *Path(path).parents)
    return next(str(each) for each in candidates if str(each) in LAYERS)


def reachable(layer):
    return {layer}.union(*(reachable(lower) for lower in LAYERS[layer]))


@pytest.fixture(scope="module")
def includes():
    """(file, header) for each include by a path from the top of the repository."""
    return [
        (str(path.relative_to(ROOT)), header)
        for folder in SOURCE_FOLDERS
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".c", ".h", ".cu", ".cuh", ".cpp")
        for header in re.findall(r'^#include "(\w+/.*)"', path.read_text(), re.M)
    ]


@pytest.fixture(scope="module")
def objects():
    """{source file: object file} for the product's C files in this build."""
    commands = BUILD / "compile_commands.json"
    if not commands.exists():
        pytest.skip("the build's object files are not here")
    found = {}
    for entry in json.loads(commands.read_text()):
        source, words = Path(entry["file"]), shlex.split(entry["command"])
        output = Path(entry["directory"], words[words.index("-o") + 1])
        is_product = any(source.is_relative_to(ROOT / folder) for folder in SOURCE_FOLDERS)
        if is_product and not output.is_relative_to(BUILD / "tests"):
            found[str(source.relative_to(ROOT))] = output
    return found


@pytest.fixture(scope="module")
def symbols(objects):
    """What each source file defines for others, and what it needs from them."""
    sources = {str(output): source for source, output in objects.items()}
    listing = subprocess.check_output(["nm", "-APg", *sources], text=True)
    defined, needed = defaultdict(set), defaultdict(set)
    for output, name, kind in re.findall(r"^(.*): (\S+) (\w)", listing, re.M):
        (needed if kind == "U" else defined)[sources[output]].add(name)
    return defined, needed


@pytest.fixture(scope="module")
def calls(symbols):
    """(file, other file) wherever the first uses a function or variable of the second."""
    defined, needed = symbols
    return [
        (user, owner)
        for user in needed
        for owner in defined
        if needed[user] & defined[owner] and not is_other_program(user, owner)
    ]


def is_other_program(user, owner):
    """The daemon and the clients are never linked together, so they may reuse a name."""
    return {user.split("/")[0], owner.split("/")[0]} == {"daemon", "client"}


@pytest.fixture(params=["includes", "calls"])
def uses(request):
    found = request.getfixturevalue(request.param)
    assert len(found) > 100
    return found


def test_every_layer_exists():
    assert all((ROOT / name).is_dir() or (ROOT / f"{name}.c").is_file() for name in LAYERS)


def test_the_files_that_the_page_names_exist():
    named = re.findall(r"`([\w/]+/\w+\.[ch])`", PAGE)
    assert len(named) > 10
    assert not [
        name for name in named if not ((ROOT / name).exists() or (ROOT / "daemon" / name).exists())
    ]


def test_folders_use_only_what_they_may(uses):
    wrong = [
        f"{user} uses {used}"
        for user, used in uses
        if layer_of(used) not in reachable(layer_of(user))
    ]
    assert not wrong, "\n".join(wrong)


def test_files_form_no_cycle(includes, calls):
    graph = defaultdict(set)
    for user, used in includes + calls:
        # A C file and its header count as one.
        user, used = Path(user).with_suffix(""), Path(used).with_suffix("")
        graph[str(user)] |= {str(used)} - {str(user)}
    graphlib.TopologicalSorter(graph).prepare()


def test_the_supervisor_links_without_cuda_compilers_or_override_code():
    """daemon/CMakeLists.txt links this program from every object file of the supervisor."""
    program = BUILD / "tests/supervisor_alone"
    listing = subprocess.check_output(["nm", "-P", program], text=True)
    names = set(re.findall(r"^\w+", listing, re.M))
    assert "daemon_run" in names
    if built_with_asan():
        names -= {"dlopen", "dlsym"}  # Its runtime has them.
    forbidden = r"dl(m?open|sym)|cu[A-Z].*|cuda_load|nvrtc.*|toolchain_.*|host_launch.*|mdb_.*"
    assert not [name for name in names if re.fullmatch(forbidden, name)]
