"""An empty or relative entry in a RUNPATH has the loader search the current folder."""

import re
import zipfile

from system import build_deb, need, run

from harness import BUILD


def is_elf(path):
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def assert_no_relative_entry(*folders):
    need("readelf")
    files = [path for folder in folders for path in folder.rglob("*") if path.suffix != ".o"]
    files = list(filter(is_elf, files))
    assert {"ovd", "ovctl", "libovd.so.1"} <= {path.name for path in files}
    for path in files:
        listing = run("env", "LC_ALL=C", "readelf", "--dynamic", path).stdout
        for entries in re.findall(r"\((?:RPATH|RUNPATH)\).*?\[(.*)\]", listing):
            for entry in entries.split(":"):
                assert re.match(r"/|\$ORIGIN(/|$)", entry), f"{path}: [{entries}]"


def test_in_the_build_tree():
    assert_no_relative_entry(BUILD / "bin", BUILD / "lib", BUILD / "tests")


def test_in_an_installation(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path)
    assert_no_relative_entry(tmp_path)


def test_in_the_deb(tmp_path_factory, tmp_path):
    run("dpkg-deb", "--extract", build_deb(tmp_path_factory), tmp_path)
    assert_no_relative_entry(tmp_path)


def test_in_the_wheel(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    assert_no_relative_entry(tmp_path)
