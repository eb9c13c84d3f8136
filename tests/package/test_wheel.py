"""What a wheel holds, and how its programs behave once it is installed."""

import contextlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from harness import BUILD, ROOT, built_with_cuda
from harness.user_home import UserHome

GLIBC = re.compile(r"(libc|libm|libdl|librt|libpthread)\.so")


def test_one_wheel_serves_every_python_and_needs_no_torch(installed, wheel):
    assert wheel.name.endswith(f"-py3-none-{sysconfig.get_platform().replace('-', '_')}.whl")
    (metadata,) = importlib.metadata.distributions(path=[str(installed.site_packages)])
    assert metadata.requires == [
        'torch>=2.10; extra == "torch"',
        'cloudpickle>=3; extra == "torch"',
    ]


def test_it_holds_the_whole_package_and_no_tests(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    source = ROOT / "client/python"
    files = [path for path in source.glob("ovd/**/*.*") if path.suffix != ".pyc"]
    assert {str(path.relative_to(source)) for path in files} <= names
    assert {"ovd/lib/libovd.so.1", "ovd/include/ovd.h"} <= names
    assert {name for name in names if "/bin/" in name} == {
        "ovd/bin/ovd",
        "ovd/bin/ovctl",
        "ovd/bin/ovd-run",
    }


def test_all_but_glibc_is_bundled_with_its_licence(installed):
    bundled = set()
    for file in ("bin/ovd", "bin/ovctl", "bin/ovd-run", "lib/libovd.so.1"):
        listing = subprocess.check_output(["ldd", installed.package / file], text=True)
        for name, path in re.findall(r"(\S+) => (\S+)", listing):
            if not GLIBC.match(name):
                assert Path(path).resolve().parent == installed.package / "lib", listing
                bundled.add(re.match(r"lib(.+?)(-\d)?\.so", name)[1])
    notices = installed.package.glob("notices/*.txt")
    assert bundled == {notice.stem.removesuffix("1") for notice in notices}


def test_no_file_names_the_folders_of_the_build(wheel, tmp_path_factory):
    archive = zipfile.ZipFile(wheel)
    folders = rb"%s|/build/" % re.escape(bytes(tmp_path_factory.getbasetemp()))
    built = [name for name in archive.namelist() if re.search("libovd|/bin/|/compiled/", name)]
    assert len(built) >= 3
    assert not [name for name in built if re.search(folders, archive.read(name))]


def test_the_command_becomes_the_daemon(installed, start_daemon):
    daemon = start_daemon(programs=installed.bin)
    assert daemon.ovctl.json("status")["pid"] == daemon.pid
    assert Path(f"/proc/{daemon.pid}/exe").resolve() == installed.package / "bin/ovd"


def test_the_signals_that_python_ignores_are_not_passed_on(installed):
    # The real programs choose their own dispositions, which would hide what they were given.
    program = installed.package / "bin/ovctl"
    program.unlink()
    program.symlink_to(shutil.which("grep"))
    words = ("SigIgn", "/proc/self/status")
    direct = subprocess.check_output([program, *words], text=True)
    assert installed.run("ovctl", *words).stdout == direct


def test_importing_needs_no_torch_and_starts_no_thread(installed):
    code = "import os, ovd; print(len(os.listdir('/proc/self/task')))"
    assert installed.run("python", "-c", code).stdout == "1\n"


def nvrtc_folders(environment, **env):
    """Compiles a CUDA override, and gives the folder that each part of NVRTC was loaded from."""
    if not built_with_cuda():
        pytest.skip("built without CUDA")
    check = ("override", "check", "rms_norm.cuda", "--arch", "sm_90")
    log = environment.run("ovctl", *check, LD_DEBUG="libs", **env).stderr
    loaded = re.findall(r"calling init: (\S+)/(libnvrtc|libnvrtc-builtins)\.so", log)
    return {name: Path(folder).resolve() for folder, name in loaded}


def test_nvrtc_is_found_in_the_toolkit(installed):
    folders = nvrtc_folders(installed)
    assert folders["libnvrtc"] == folders["libnvrtc-builtins"]


def link_nvrtc(environment, folder):
    toolkit = nvrtc_folders(environment)["libnvrtc"]
    folder.mkdir(parents=True, exist_ok=True)
    for library in toolkit.glob("libnvrtc*.so.*"):
        (folder / library.name).symlink_to(library)
    return {"libnvrtc": folder, "libnvrtc-builtins": folder}


@pytest.mark.parametrize("place", ["cu13", "cuda_nvrtc"])
def test_nvrtc_is_found_beside_pytorch(installed, place):
    linked = link_nvrtc(installed, installed.site_packages / "nvidia" / place / "lib")
    assert nvrtc_folders(installed) == linked


@pytest.mark.parametrize(
    "place", [".", "nvidia/cuda_nvrtc/lib", "../.."], ids=["folder", "wheel", "conda"]
)
def test_nvrtc_is_found_where_the_environment_says(installed, tmp_path, place):
    other = tmp_path / "it's/lib/python3/site-packages"
    other.mkdir(parents=True)
    linked = link_nvrtc(installed, (other / place).resolve())
    assert nvrtc_folders(installed, OVD_CUDA_PATH=f"/absent::{other}") == linked
    assert nvrtc_folders(installed, OVD_CUDA_PATH=other.relative_to("/")) != linked


def test_a_damaged_nvrtc_is_passed_over(installed, tmp_path):
    for major in (12, 13):
        (tmp_path / f"libnvrtc.so.{major}").write_text("cut short")
    assert nvrtc_folders(installed, OVD_CUDA_PATH=tmp_path) == nvrtc_folders(installed)


def test_pytorch_is_served_from_the_installation(installed, start_daemon, tmp_path):
    torch = pytest.importorskip("torch.version")
    (installed.site_packages / "torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    daemon = start_daemon(programs=installed.bin, first_call="wait", allow_slower=True)
    script = tmp_path / "script.py"
    script.write_text("import torch; print(torch.rms_norm(torch.full((2, 64), 3.0), [64]).sum())")
    words = ("-m", "ovd.torch", "--stats", script)
    # The shim was compiled with the wheel.
    env = {"OVD_SOCKET": daemon.socket, "OVD_CACHE": tmp_path / "cache", "CXX": "false"}
    done = installed.run("python", *words, **env)
    assert done.stdout.startswith("tensor(128.")
    assert '"served_by": {"rms_norm.host": 1}' in done.stderr


def test_ovd_run_serves_a_python_that_ignores_or_replaces_its_path(installed):
    torch = pytest.importorskip("torch.version")
    (installed.site_packages / "torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    code = "import torch; torch.rms_norm(torch.ones(2, 64), [64])"
    script = '"$0" -I -c "$1" && PYTHONPATH=src "$0" -c "$1"'
    with contextlib.closing(UserHome(installed.bin)) as home:
        home.write_policy("first_call: wait, allow_slower: true")
        env = {"PYTHONPATH": None, "CUDA_VISIBLE_DEVICES": "MIG-none"}
        done = home.served("sh", "-c", script, installed.bin / "python", code, env=env)
        assert done.stderr.count("ovd: served 1 of 1 calls") == 2
        assert home.run(installed.bin / "python", "-c", code, env=env).stderr == ""


def test_a_shim_that_does_not_compile_is_left_out_and_fails_nothing(tmp_path):
    pytest.importorskip("torch.version")
    shutil.copytree(BUILD / "python", tmp_path / "python", symlinks=True)
    command = [sys.executable, ROOT / "client/python/backend/package_shim.py", tmp_path / "python"]
    said = subprocess.check_output(command, env={**os.environ, "CXX": "false"}, text=True)
    assert "will be compiled at its first use" in said
    assert "false failed" in said
    assert not list(tmp_path.glob("python/ovd/torch/compiled/*"))
