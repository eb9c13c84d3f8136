"""The .deb: what it holds, and what dpkg does with it."""

import re
import stat
import zipfile

import pytest
from system import build_deb, need, run, throwaway_system

from harness import BUILD

POLICY = "etc/ovd/policy.yaml"
WANTED = "etc/systemd/system/multi-user.target.wants/ovd.service"


@pytest.fixture
def deb(tmp_path_factory):
    return build_deb(tmp_path_factory)


@pytest.fixture
def system(deb, tmp_path):
    with throwaway_system(tmp_path) as system:
        system.install(deb)
        yield system


def test_it_depends_on_a_compiler_and_on_each_library(deb):
    depends = run("dpkg-deb", "--field", deb, "Depends").stdout
    names = set(re.findall(r"[a-z][a-z0-9.+-]+", depends))
    assert {"gcc", "c-compiler", "libc6-dev", "adduser"} <= names
    for library in ("jansson", "lmdb", "protobuf-c", "sodium", "uv", "yaml"):
        assert any(name.startswith(f"lib{library}") for name in names), depends


def test_its_files_are_in_place_and_open_to_read(deb, tmp_path):
    run("dpkg-deb", "--raw-extract", deb, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"DEBIAN", "etc", "usr"}
    in_etc = {f"/{path.relative_to(tmp_path)}" for path in tmp_path.glob("etc/*/*")}
    assert in_etc == set((tmp_path / "DEBIAN/conffiles").read_text().split())
    pages = {path.name for path in tmp_path.glob("usr/share/man/*/*")}
    assert pages == {"ovctl.1.gz", "ovd-policy.5.gz", "ovd-run.1.gz", "ovd.8.gz"}
    listing = run("dpkg-deb", "--contents", deb).stdout.splitlines()
    assert {tuple(line.split()[:2]) for line in listing} == {
        (mode, "root/root") for mode in ("drwxr-xr-x", "-rwxr-xr-x", "-rw-r--r--", "lrwxrwxrwx")
    }


def test_a_plain_installation_stays_in_its_prefix(tmp_path):
    need("lowdown")
    run("env", f"DESTDIR={tmp_path}", "cmake", "--install", BUILD, "--prefix", "/prefix")
    assert [path.name for path in tmp_path.iterdir()] == ["prefix"]
    assert (tmp_path / "prefix/share/man/man8/ovd.8").is_file()
    assert (tmp_path / "prefix/share/bash-completion/completions/ovctl").is_file()


def test_the_wheel_has_none_of_it(wheel):
    names = "\n".join(zipfile.ZipFile(wheel).namelist())
    assert not re.findall(r"share/man/|bash-completion|ovd\.service|seed-state|etc/", names)


def test_installing_makes_a_user_and_enables_the_service(system):
    _, _, uid, _, _, home, shell = system.run("getent", "passwd", "ovd").stdout.strip().split(":")
    assert (0 < int(uid) < 1000, home, shell) == (True, "/var/lib/ovd", "/usr/sbin/nologin")
    assert system.run("id", "-Gn", "ovd").stdout == "ovd\n"
    assert (system / WANTED).is_symlink()
    assert (system / "usr/libexec/ovd/seed-state").stat().st_mode & stat.S_IXOTH
    system.run("ovctl", "policy", "check", f"/{POLICY}")


def test_ovd_run_gives_a_python_the_package_and_a_removal_takes_its_bytecode(system):
    code = "from ovd import _core; print(_core.load_libovd()._name)"
    # A daemon would outlive the test.
    done = system.run(
        "env", "PYTHONPATH=/usr/share/ovd/python/ovd/_site", "/usr/bin/python3", "-c", code
    )
    assert done.stdout == "/usr/share/ovd/python/ovd/lib/libovd.so.1\n"
    assert system.run("/usr/share/ovd/python/ovd/bin/ovd-run", "--version").stdout.startswith(
        "ovd-run"
    )
    system.dpkg("--remove", "ovd")
    assert not (system / "usr/share/ovd").exists()


def test_systemd_accepts_the_unit_and_finds_it_confined(system):
    need("systemd-analyze")
    unit = "/usr/lib/systemd/system/ovd.service"
    # A misspelt key is only a warning.
    verify = ("systemd-analyze", "verify", "--man=no", "--recursive-errors=no", unit)
    assert "ovd.service" not in system.run(*verify).stderr
    system.run("systemd-analyze", "security", "--offline=true", "--threshold=25", unit)

    text = (system / unit).read_text()
    (system / unit).write_text(text.replace("ProtectHome=", "ProtectHouse="))
    assert "ProtectHouse" in system.run("sh", "-c", '"$@" 2>&1 || true', "-", *verify).stdout


def test_only_a_purge_takes_the_operators_work(system, deb):
    edited = "version: 1\ndefaults: {use: reference}\n"
    (system / POLICY).write_text(edited)
    (system / "var/lib/ovd/denials").mkdir(parents=True)
    (system / WANTED).unlink()

    system.install(deb)
    assert not (system / WANTED).is_symlink()
    system.dpkg("--remove", "ovd")
    assert not (system / "usr/bin/ovd").exists()
    assert (system / POLICY).read_text() == edited
    assert (system / "var/lib/ovd/denials").exists()

    system.dpkg("--purge", "ovd")
    for path in ("etc/ovd", "etc/default/ovd", "var/lib/ovd", "usr/share/ovd"):
        assert not (system / path).exists()
    system.install(deb)
    assert (system / WANTED).is_symlink()
