"""
Decides which of a job's processes speaks for it.

Any process of rank 0 that has counted calls reports them. A job that made none must say so too, and
only once, though its launcher, data loaders and compile workers have all imported torch. That falls
to its *leader*: the outermost process to import torch, unless one below it proves to be the job
itself. That one tells the leader, through a socket whose name is in the environment.
"""

import contextlib
import functools
import os
import socket
from types import ModuleType
from typing import Any

from ovd import _imports

# The leader's $LOCAL_RANK, a colon, and its socket's name in the abstract namespace.
_LEADER = "OVD_RUN_LEADER"
# torchrun, accelerate and DeepSpeed; Open MPI; MPICH; Slurm.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")

_outer_leader = ""
# None unless this process leads.
_inbox: socket.socket | None = None
# None unless it has joined a process group.
_group_rank: int | None = None


def _tell_outer_leader() -> None:
    if _outer_leader:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.sendto(b"!", socket.MSG_DONTWAIT, f"\0{_outer_leader}")


def _note_process_groups(c10d: ModuleType) -> None:
    """A spawned rank has no variable that says so, and its group is often gone by its exit."""
    stock = c10d._update_default_pg

    @functools.wraps(stock)
    def update_default_group(group: Any) -> None:
        global _group_rank
        stock(group)
        if group is not None:
            _group_rank = group.rank()
            _tell_outer_leader()

    vars(c10d)["_update_default_pg"] = update_default_group


def _follow_parent() -> None:
    """For a forked child. That of a later rank stays one, and that of rank 0 is no rank."""
    global _inbox, _outer_leader, _group_rank
    if _inbox and _inbox.fileno() >= 0:
        _outer_leader = _inbox.getsockname()[1:].decode()
        _inbox.close()
    _inbox, _group_rank = None, _group_rank or None


def start() -> None:
    global _inbox, _outer_leader
    local_rank = os.environ.get("LOCAL_RANK", "")
    leaders_rank, _, _outer_leader = os.environ.get(_LEADER, "").rpartition(":")
    if not _outer_leader or leaders_rank != local_rank:
        _tell_outer_leader()
        name = f"ovd-run-{os.urandom(8).hex()}"
        _inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        _inbox.bind(f"\0{name}")
        os.environ[_LEADER] = f"{local_rank}:{name}"
    os.register_at_fork(after_in_child=_follow_parent)
    _imports.when_imported("torch.distributed.distributed_c10d", _note_process_groups)


def is_first_rank() -> bool:
    if _group_rank is not None:
        return _group_rank == 0
    return next(filter(None, map(os.environ.get, _RANK_VARIABLES)), "0") == "0"


def is_own_process() -> bool:
    """Whether the user or a launcher started this process, and not the job as a helper."""
    return _inbox is not None


def _leads() -> bool:
    if _inbox:
        with contextlib.suppress(OSError):
            return not _inbox.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK)
    return _inbox is not None


def claim_report(has_calls: bool) -> bool:
    """Whether this process, which is about to exit, prints a report."""
    reports = has_calls or _group_rank is not None or _leads()
    if _inbox:
        _inbox.close()
    if reports:
        _tell_outer_leader()
    return reports and is_first_rank()
