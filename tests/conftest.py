"""Fixtures of the scenario and GPU suites."""

import contextlib

import pytest

pytest.register_assert_rewrite("harness")

from harness import built_with_cuda, cuda, processes  # noqa: E402
from harness.daemon import Daemon, private_environment  # noqa: E402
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
def shared_daemon(module_daemons, backend):
    """One daemon for all of a file's tests, which must leave its policy and denials alone."""
    stack, daemons = module_daemons
    if backend not in daemons:
        daemons[backend] = stack.enter_context(contextlib.closing(Daemon(backend))).start()
    daemon = daemons[backend]
    known = len(daemon.log())
    yield daemon
    while daemon.clients:
        daemon.clients.pop().close()
    print(daemon.log()[known:])


@pytest.fixture
def ovctl(tmp_path):
    """ovctl with no daemon to talk to, run in tmp_path. With one, use daemon.ovctl."""
    return Ovctl(private_environment(tmp_path), tmp_path)
