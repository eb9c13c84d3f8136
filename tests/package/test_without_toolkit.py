"""With no CUDA toolkit, pip takes NVIDIA's wheels. Tests that fetch them skip without an index."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from system import need, run

from harness import BUILD, ROOT, built_with_cuda

BACKEND = ROOT / "client/python/backend"
HIDDEN = "CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit"
CHECK = ("override", "check", "rms_norm.cuda", "--arch", "sm_90")
needs_cuda = pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")


def requirements(settings=None, **env):
    """Those of NVIDIA's wheels that the back end asks pip for."""
    pytest.importorskip("scikit_build_core")
    code = f"import ovd_backend; print(*ovd_backend.get_requires_for_build_wheel({settings!r}))"
    env = {**os.environ, "PYTHONPATH": f"{BACKEND}:{env.pop('PYTHONPATH', '')}", **env}
    names = run(sys.executable, "-c", code, cwd=ROOT, env=env).stdout.split()
    return dict(name.split("==") for name in names if name.startswith("nvidia"))


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    download = ("download", "--no-deps", "--retries=0", "--dest", tmp_path_factory.mktemp("index"))
    command = [sys.executable, "-m", "pip", *download, "scikit-build-core"]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("no package index can be reached")


@pytest.fixture(scope="module")
def cuda_12(index, tmp_path_factory):
    """A folder with the wheels of CUDA 12."""
    folder = tmp_path_factory.mktemp("cuda 12")
    wheels = map("==".join, requirements({"cmake.define.OVD_CUDA_WHEELS": "12"}).items())
    run(sys.executable, "-m", "pip", "install", "--target", folder, *wheels, timeout=900)
    yield folder
    shutil.rmtree(folder)


def run_without_toolkit(*command, status=0, **env):
    """In a mount namespace where the toolkit's libraries are gone."""
    need("unshare")
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace here")
    log = run(BUILD / "bin/ovctl", *CHECK, env={**os.environ, "LD_DEBUG": "libs"}).stderr
    library = Path(re.search(r"calling init: (\S+/libnvrtc\.so\S+)", log)[1]).resolve()
    if (library.parent / "libc.so.6").exists():
        pytest.skip("the toolkit's libraries are among the system's")
    hide = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', library.parent)
    return run(*hide, *command, status=status, env={**os.environ, **env})


@needs_cuda
def test_with_a_toolkit_no_wheel_is_fetched():
    assert requirements() == {}


def test_the_parts_of_nvcc_are_of_one_release():
    wheels = requirements({"cmake.define.OVD_CUDA_WHEELS": "13"})
    assert wheels["nvidia-cuda-nvcc"] == wheels["nvidia-nvvm"] == wheels["nvidia-cuda-crt"]


@pytest.mark.parametrize(
    ("settings", "env"),
    [
        ({"cmake.define.OVD_CUDA": "OFF"}, {}),
        ({"skbuild.cmake.define.OVD_CUDA": "false"}, {}),
        ({"cmake.args": ["-DA=1", "-DOVD_CUDA:BOOL=0"]}, {}),
        ({}, {"CMAKE_ARGS": "-D OVD_CUDA=no"}),
        ({}, {"SKBUILD_CMAKE_ARGS": "-DA=1;-DOVD_CUDA=OFF"}),
        ({}, {"SKBUILD_CMAKE_DEFINE": "A=1;OVD_CUDA=OFF"}),
    ],
)
def test_a_host_only_build_fetches_no_wheel(settings, env):
    assert requirements({f"cmake.define.{HIDDEN}": "ON", **settings}, **env) == {}


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="the driver decides")
@pytest.mark.parametrize(
    ("cuda", "wheel"),
    [("12.8", "nvidia-cuda-nvrtc-cu12"), ("13.2", "nvidia-cuda-nvcc"), (None, "nvidia-cuda-nvcc")],
)
def test_with_no_driver_the_wheels_suit_pytorch(tmp_path, cuda, wheel):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text(f"cuda = {cuda!r}")
    assert wheel in requirements({f"cmake.define.{HIDDEN}": "ON"}, PYTHONPATH=str(tmp_path))


def test_without_the_wheels_the_build_fails_and_says_what_to_do(environment, checkout):
    pip = (sys.executable, "-m", "pip", "wheel", "--no-index", "--no-build-isolation", checkout)
    done = run(*pip, f"-Ccmake.define.{HIDDEN}=ON", status=1, cwd=checkout)
    assert "there is no CUDA toolkit" in done.stderr
    assert "-Ccmake.define.OVD_CUDA=OFF" in done.stderr
    assert re.search(r"pip install .*nvidia-cuda-nvcc==13\.", done.stderr)


def test_plain_cmake_still_builds_the_host_back_end(tmp_path):
    done = run("cmake", "-S", ROOT, "-B", tmp_path, f"-D{HIDDEN}=ON", "-DBUILD_TESTING=OFF")
    assert "building the host back end only" in done.stdout


@needs_cuda
def test_pip_installs_gpu_kernels_and_the_shim_beside_pytorch(
    index, environment, checkout, tmp_path
):
    torch = pytest.importorskip("torch.version")
    packages = Path(torch.__file__).parents[1]
    (environment.site_packages / "torch.pth").write_text(str(packages))
    (environment.site_packages / "nvidia").symlink_to(packages / "nvidia")
    # test_wheel.py runs a shim that was really compiled. Here it is enough that one was asked for.
    cxx = tmp_path / "cxx"
    cxx.write_text('#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\n: >"$2"\n')
    cxx.chmod(0o755)
    temporary = tmp_path / "temporary files"
    temporary.mkdir()

    defines = (f"{HIDDEN}=ON", "OVD_CUDA_ARCHS=90", "CMAKE_C_FLAGS_RELWITHDEBINFO=-O0")
    install = ("install", "-v", f"git+file://{checkout}", *(f"-Ccmake.define.{d}" for d in defines))
    done = environment.run("python", "-m", "pip", *install, CXX=cxx, TMPDIR=temporary)
    assert "Taking CUDA from NVIDIA's wheels" in done.stderr
    assert not list(environment.site_packages.glob("nvidia*.dist-info"))
    assert bytes(temporary) not in (environment.package / "bin/ovd").read_bytes()

    code = "from ovd.torch import _build; print(_build.start())"
    assert environment.run("python", "-c", code, OVD_CACHE=tmp_path / "cache").stdout == "True\n"
    done = run_without_toolkit(environment.bin / "ovctl", *CHECK, "--json")
    assert {shape["result"] for shape in json.loads(done.stdout)["shapes"]} == {"compiled"}


@needs_cuda
def test_the_wheels_of_cuda_12_build_the_same_kernels_with_no_nvcc(cuda_12, tmp_path):
    need("ninja")
    options = ("-DSKBUILD=2", f"-DPython_EXECUTABLE={sys.executable}", "-DBUILD_TESTING=OFF")
    options += ("-DOVD_CUDA_WHEELS=12", "-DOVD_CUDA_ARCHS=90", "-GNinja")
    options += (f"-DSKBUILD_PLATLIB_DIR={tmp_path}/wheel",)
    env = {**os.environ, "PYTHONPATH": str(cuda_12)}
    run("cmake", "-S", ROOT, "-B", tmp_path, *options, env=env)
    images = [path.relative_to(BUILD) for path in BUILD.glob("[dk]*/*.fatbin")]
    assert len(images) >= 8
    # The C files that use the driver's header must do with CUDA 12's too.
    sources = [*ROOT.glob("[dk]*/**/cuda_*.c"), *ROOT.glob("client/**/*cuda.c")]
    run("ninja", "-C", tmp_path, *images, *(f"{source}^" for source in sources))

    def kernels(image):
        return set(re.findall(rb"\.nv\.constant0\.([a-z]\w+)\0", image.read_bytes()))

    for image in images:
        assert kernels(tmp_path / image) == kernels(BUILD / image) != set()


@needs_cuda
def test_nvrtc_12_and_its_headers_serve_any_build(cuda_12, tmp_path):
    folder = tmp_path / "mine"
    run(BUILD / "bin/ovctl", "override", "new", "mine", "rms_norm", "--backend=cuda", cwd=tmp_path)
    (source,) = folder.glob("*.cu")
    source.write_text(f"#include <cuda_bf16.h>\n{source.read_text()}")
    check = ("override", "check", folder, "--arch", "sm_90", "--json")
    env = {"OVD_CUDA_PATH": str(cuda_12), "LD_DEBUG": "libs"}
    done = run_without_toolkit(BUILD / "bin/ovctl", *check, **env)
    shapes = json.loads(done.stdout)["shapes"]
    assert {shape["result"] for shape in shapes} == {"compiled"}
    # nvJitLink builds the copy whose warps are delayed.
    assert f"calling init: {cuda_12}/nvidia/nvjitlink/lib/libnvJitLink.so.12" in done.stderr
    assert "will not delay" not in done.stdout


@needs_cuda
def test_with_no_nvrtc_the_message_says_how_to_get_it():
    done = run_without_toolkit(BUILD / "bin/ovctl", *CHECK, status=1)
    assert re.search("cannot load NVRTC: .*pip install .*OVD_CUDA_PATH", done.stdout + done.stderr)
