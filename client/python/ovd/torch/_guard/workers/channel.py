"""Carries objects and descriptors between a job, its fork server and their workers."""

import array
import mmap
import os
import pickle
import select
import socket
from collections.abc import Iterable, Sequence
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

# A larger message goes in a memfd.
_MAX_INLINE_BYTES = 1024
_MAX_DESCRIPTORS = 4
_IN_MEMFD = b"\0"


def store(value: object) -> int:
    """Returns a memfd that holds the value. The job's data never touch a disk."""
    descriptor = os.memfd_create("ovd-guard")
    try:
        with open(descriptor, "wb", closefd=False) as file:
            # A call may hold enums and named tuples of the job's __main__.
            cloudpickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def load(descriptor: int) -> Any:
    with mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as data:
        return pickle.loads(data)


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def wait(descriptors: Iterable[int], timeout_s: float | None) -> None:
    """Returns once one of them can be read, or at the timeout."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    poller.poll(None if timeout_s is None else min(max(timeout_s, 0), 3600) * 1000)


class Channel:
    """One end of a pair of sockets."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        # The job may have given all its sockets a timeout.
        self._socket.setblocking(True)
        self._socket.set_inheritable(False)

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(one.detach()), cls(other.detach())

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: object, descriptors: Sequence[int] = (), *, block: bool = True) -> None:
        """Raises OSError if the other end is closed, or is full and `block` is false."""
        data, own = pickle.dumps(message), []
        if len(data) > _MAX_INLINE_BYTES:
            data, own = _IN_MEMFD, [store(message)]
        rights = array.array("i", [*descriptors, *own])
        try:
            self._socket.sendmsg(
                [data],
                [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if rights else [],
                socket.MSG_NOSIGNAL | (0 if block else socket.MSG_DONTWAIT),
            )
        finally:
            close_all(own)

    def receive(self) -> tuple[Any, list[int]] | None:
        """
        Returns a message and its descriptors, which the caller closes, or None if none is waiting.
        Raises EOFError once the other end is closed.
        """
        rights = array.array("i")
        try:
            data, controls, flags, _ = self._socket.recvmsg(
                _MAX_INLINE_BYTES,
                socket.CMSG_SPACE(_MAX_DESCRIPTORS * rights.itemsize),
                socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC,
            )
        except BlockingIOError:
            return None
        except OSError as error:
            raise EOFError from error
        for _, _, control in controls:
            rights.frombytes(control)
        descriptors = rights.tolist()
        # Descriptors are cut off if this process has too many open.
        if not data or flags & socket.MSG_CTRUNC:
            close_all(descriptors)
            raise EOFError
        if data != _IN_MEMFD:
            return pickle.loads(data), descriptors
        try:
            return load(descriptors[-1]), descriptors[:-1]
        finally:
            os.close(descriptors[-1])
