"""Each way of installing with pip gives a package that needs nothing that it was built from."""

import shutil

import pytest

from harness import ROOT
from harness.overrides import files_in, flat_copy


@pytest.fixture
def check_works(environment, start_daemon, tmp_path):
    def check():
        daemon = start_daemon(programs=environment.bin, allow_slower=True)
        served = daemon.ovctl.json("run", "rms_norm", "m=4", "n=64", "--wait", "--check")
        assert served["served_by"] == "rms_norm.host"

        for backend in ("cuda", "host"):
            source = ROOT / "kernels/ops/rms_norm/starter" / backend
            installed = environment.package / "share/ovd/starters/rms_norm" / backend
            assert files_in(installed) == files_in(flat_copy(source, tmp_path / backend))

        code = "import ovd; print(ovd.__version__)"
        version = environment.run("python", "-c", code).stdout.strip()
        assert environment.run("ovd", "--version").stdout.split() == ["ovd", version]
        assert (environment.site_packages / f"ovd-{version}.dist-info").is_dir()

    return check


def test_from_a_wheel(environment, wheel, check_works):
    environment.install(wheel)
    check_works()


def test_from_an_sdist(environment, dist, check_works):
    environment.install(*dist.glob("*.tar.gz"))
    check_works()


@pytest.mark.parametrize("source", [".", "git+file://{}"], ids=["folder", "git-url"])
def test_from_a_checkout(environment, checkout, source, check_works):
    environment.install(source.format(checkout), cwd=checkout)
    shutil.rmtree(checkout)
    check_works()


def test_missing_system_packages_are_named_together(environment, checkout, tmp_path):
    only = tmp_path / "pkgconfig"
    only.mkdir()
    (only / "libuv.pc").write_text("Name: libuv\nDescription: too old\nVersion: 1.0\n")
    done = environment.install(checkout, status=1, PKG_CONFIG_LIBDIR=only, PKG_CONFIG_PATH="")
    packages = "libprotobuf-c-dev libuv1-dev liblmdb-dev libyaml-dev libjansson-dev libsodium-dev"
    packages += " libseccomp-dev"
    assert f"apt-get install {packages}\n" in done.stderr
