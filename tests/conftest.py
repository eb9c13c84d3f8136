"""Hooks and fixtures that all the pytest suites share."""

import contextlib
import functools
import gc
import os
from pathlib import Path

import pytest

# Workers keep the cores busy, so threads of numpy or PyTorch would only spin. They read this once,
# when they are imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest.register_assert_rewrite("harness")

from harness import PATIENCE_S, built_with_cuda, cuda, processes, sanitizers  # noqa: E402
from harness.code_cache import CodeCache  # noqa: E402
from harness.daemon import Daemon, private_environment  # noqa: E402
from harness.grouped_gemm import override_of, start_compiles  # noqa: E402
from harness.ovctl import Ovctl  # noqa: E402
from harness.user_home import UserHome  # noqa: E402

REPORTS = pytest.StashKey()
# A worker of the PyTorch suite takes about a gigabyte of memory.
MAX_WORKERS = 8


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """For `-n auto`: one more than the cores, since tests spend some of their time waiting."""
    return min(len(os.sched_getaffinity(0)) + 1, MAX_WORKERS)


def pytest_sessionstart(session):
    processes.adopt_orphans()
    stack = contextlib.ExitStack()
    session.config.add_cleanup(stack.close)
    session.stash[REPORTS] = stack.enter_context(sanitizers.report_folder())


def pytest_collection_finish():
    """Spares every later garbage collection a walk over the modules and tests, which all stay."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Looks once the fixtures have ended, as a daemon's leaks show only when it exits."""
    try:
        return (yield)
    finally:
        if reports := sanitizers.take_reports(item.session.stash[REPORTS]):
            pytest.fail(f"a sanitizer reported:\n{reports}", pytrace=False)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if not cuda.has_gpu():
            pytest.skip("no GPU")
        if not built_with_cuda():
            pytest.skip("built without CUDA")
        if mark.kwargs.get("sm") not in (None, cuda.sm()):
            pytest.skip(f"the GPU is not sm_{mark.kwargs['sm']}")


@pytest.fixture
def take_reports(request):
    """For a test that provokes a sanitizer: a report that it has taken does not fail it."""
    return lambda: sanitizers.take_reports(request.session.stash[REPORTS])


@pytest.fixture
def backend(request):
    """The back end of a test that is not marked with harness.both_backends."""
    return "cuda" if request.node.get_closest_marker("gpu") else "host"


@pytest.fixture(scope="module")
def open_daemon(request, tmp_path_factory):
    """Gives a function that makes a daemon, and has an ExitStack close it."""
    cache = None
    if request.node.get_closest_marker("warm_cache"):
        parent = os.environ.get("OVD_TEST_CODE_CACHE") or tmp_path_factory.getbasetemp() / "code"
        cache = CodeCache(Path(parent, request.path.stem))

    def make(stack, backend, options):
        daemon = stack.enter_context(contextlib.closing(Daemon(backend, **options)))
        if cache and backend == "host":
            cache.copy_to(daemon)
            stack.callback(cache.copy_from, daemon)
        return daemon

    return make


@pytest.fixture
def make_daemon(open_daemon, backend):
    """Makes daemons that are not started yet, from the keywords of harness.daemon.Daemon."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: open_daemon(stack, backend, options)


@pytest.fixture
def start_daemon(make_daemon):
    return lambda **options: make_daemon(**options).start()


@pytest.fixture
def daemon(start_daemon):
    """A daemon with the shipped policy and overrides."""
    return start_daemon()


@pytest.fixture
def client(daemon):
    return daemon.connect()


@pytest.fixture(scope="module")
def module_daemons(open_daemon):
    with contextlib.ExitStack() as stack:
        yield functools.partial(open_daemon, stack), {}


@pytest.fixture
def shared_options():
    """The keywords of shared_daemon. A file may have its own."""
    return {}


@contextlib.contextmanager
def borrowed(module_daemons, key, backend, options):
    """The file's daemon of that key, for one test."""
    make, daemons = module_daemons
    if key not in daemons:
        daemons[key] = make(backend, options).start()
    daemon = daemons[key]
    known = len(daemon.log())
    try:
        yield daemon
    finally:
        while daemon.clients:
            daemon.clients.pop().close()
        print(daemon.log()[known:])


@pytest.fixture
def shared_daemon(module_daemons, backend, shared_options):
    """One daemon for all of a file's tests, which must not trip over each other's changes."""
    with borrowed(module_daemons, backend, backend, shared_options) as daemon:
        yield daemon


@pytest.fixture
def gemm_client(request, module_daemons, backend, shared_options, kernel):
    """
    A client of a daemon that may use only the test's `kernel`, so that no other can stand in for
    it. The file's tests of that kernel share it. The first starts the compiles for the `case`
    parameter of each that will run, so that they do not wait for one after another.
    """
    options = shared_options | {"use": override_of(kernel)}
    with borrowed(module_daemons, (backend, kernel), backend, options) as daemon:
        client = daemon.connect()
        # A call can find the trials of the whole file ahead of its own.
        client.socket.settimeout(8 * PATIENCE_S)
        if kernel != "reference" and not client.counters()["requests"]:
            tests = [item for item in request.session.items if item.path == request.path]
            given = [test.callspec.params for test in tests if hasattr(test, "callspec")]
            start_compiles(daemon, [p["case"] for p in given if p.get("kernel") == kernel])
        yield client


@pytest.fixture
def ovctl(tmp_path):
    """ovctl with no daemon to talk to, run in tmp_path. With one, use daemon.ovctl."""
    return Ovctl(private_environment(tmp_path), tmp_path)


@pytest.fixture
def home():
    with contextlib.closing(UserHome()) as user_home:
        yield user_home
