"""Fixtures of the scenario and GPU suites."""

import contextlib

import pytest

pytest.register_assert_rewrite("harness")

from harness import PATIENCE_S, built_with_cuda, cuda, processes  # noqa: E402
from harness.daemon import Daemon, private_environment  # noqa: E402
from harness.grouped_gemm import start_compiles  # noqa: E402
from harness.ovctl import Ovctl  # noqa: E402


def pytest_sessionstart():
    processes.adopt_orphans()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not cuda.has_gpu():
            pytest.skip("no GPU")
        if not built_with_cuda():
            pytest.skip("built without CUDA")


@pytest.fixture
def backend(request):
    """The back end of a test that is not marked with harness.both_backends."""
    return "cuda" if request.node.get_closest_marker("gpu") else "host"


@pytest.fixture
def make_daemon(backend):
    """Makes daemons that are not started yet, from the keywords of harness.daemon.Daemon."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Daemon(backend, **options)))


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
def module_daemons():
    with contextlib.ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def shared_options():
    """The keywords of shared_daemon. A file may have its own."""
    return {}


@pytest.fixture
def shared_daemon(module_daemons, backend, shared_options):
    """One daemon for all of a file's tests, which must not trip over each other's changes."""
    stack, daemons = module_daemons
    if backend not in daemons:
        daemon = stack.enter_context(contextlib.closing(Daemon(backend, **shared_options)))
        daemons[backend] = daemon.start()
    daemon = daemons[backend]
    known = len(daemon.log())
    yield daemon
    while daemon.clients:
        daemon.clients.pop().close()
    print(daemon.log()[known:])


@pytest.fixture
def gemm_client(request, shared_daemon):
    """
    A client of shared_daemon. On a GPU, a file's first test starts the compiles for the `case`
    parameter of each of its tests that will run, so that they do not wait for one after another.
    """
    client = shared_daemon.connect()
    # A call can find the trials of the whole file ahead of its own.
    client.socket.settimeout(4 * PATIENCE_S)
    if shared_daemon.backend == "cuda" and not client.counters()["requests"]:
        tests = [item for item in request.session.items if item.path == request.path]
        given = [test.callspec.params for test in tests if hasattr(test, "callspec")]
        cases = [p["case"] for p in given if "case" in p and p.get("kernel") != "reference"]
        start_compiles(shared_daemon, cases)
    return client


@pytest.fixture
def ovctl(tmp_path):
    """ovctl with no daemon to talk to, run in tmp_path. With one, use daemon.ovctl."""
    return Ovctl(private_environment(tmp_path), tmp_path)
