"""Who may connect, who may change things, and whose buffers a client can name."""

import grp
import os
import stat

import pytest

from harness.rms_norm import RmsNorm
from harness.users import NOBODY, acting_as, needs_root, start_with_group
from harness.wire import WireError


@pytest.mark.parametrize("umask", ["000", "077"])
@pytest.mark.parametrize("shared", [False, True], ids=["owner", "group"])
def test_socket_mode_ignores_the_umask(make_daemon, umask, shared):
    daemon = make_daemon(args=["--group", grp.getgrgid(os.getgid()).gr_name] if shared else [])
    daemon.wrapper = ["sh", "-c", f'umask {umask} && exec "$@"', "sh"]
    daemon.start()
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == (0o660 if shared else 0o600)
    assert not daemon.state.stat().st_mode & 0o022


@needs_root
def test_another_user_cannot_connect(daemon):
    daemon.folder.chmod(0o755)
    with acting_as(NOBODY, NOBODY), pytest.raises(PermissionError):
        daemon.connect()


@needs_root
def test_group_members_run_ops_but_change_nothing(make_daemon):
    daemon = start_with_group(make_daemon, NOBODY)
    denial = daemon.connect().deny(daemon.shipped, "n=8")
    with acting_as(NOBODY, NOBODY - 1), pytest.raises(PermissionError):
        daemon.connect()
    with acting_as(NOBODY, NOBODY):
        member = daemon.connect()

    for request in (
        {"add_denial": {"override": daemon.shipped}},
        {"remove_denials": {"ids": [denial.id]}},
        {"reload_policy": {}},
        {"clear_faults": {"all": True}},
    ):
        with pytest.raises(WireError, match="ERROR_PERMISSION"):
            member.call(**request)
    assert [kept.id for kept in member.denials()] == [denial.id]
    assert RmsNorm(member, (4, 64)).run(wait=True).served_by == daemon.shipped


def test_client_can_name_only_its_own_buffers(daemon, client):
    owner = RmsNorm(client, (4, 64))
    owner.y.clear()
    other = daemon.connect()
    with pytest.raises(WireError, match="ERROR_NOT_FOUND"):
        other.call(run=owner.message())
    with pytest.raises(WireError, match="ERROR_NOT_FOUND"):
        other.call(release_buffer={"id": owner.y.buffer.id})

    # Whether or not its ids are the same as the owner's, they mean its own memory.
    RmsNorm(other, (4, 64)).run()
    assert owner.y.untouched()
    owner.run()
