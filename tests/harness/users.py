"""Connecting as another user."""

import contextlib
import grp
import os

import pytest

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@contextlib.contextmanager
def acting_as(uid, gid):
    """A socket's peer credentials are the effective ids at the time of connecting."""
    groups, own_gid = os.getgroups(), os.getegid()
    try:
        os.setgroups([])
        os.setegid(gid)
        os.seteuid(uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        os.setgroups(groups)


def start_with_group(make_daemon, gid):
    daemon = make_daemon(args=["--group", grp.getgrgid(gid).gr_name])
    daemon.folder.chmod(0o755)
    return daemon.start()
