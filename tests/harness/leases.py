"""The client's half of leases, from protocol.md alone: a ledger, the generation, and asking."""

import mmap
import os
import struct

# numpy would load it on first use, which may be as a user who cannot read Python's own files.
import numpy.random  # noqa: F401

from harness.rms_norm import RmsNorm
from harness.wire import memfd

HEADER = struct.Struct("=QQ")
RECORD = struct.Struct("=24s64s72s384sQIIIIII")
FAULT_ENTRY = struct.Struct("=II24s384s")
MAX_RECORDS = 4096
LEDGER_BYTES = HEADER.size + MAX_RECORDS * RECORD.size
TOKEN = 0x70CE


class Holder:
    """Enrols a client. Its ledger has whatever `record` and `set_header` put there."""

    def __init__(self, client):
        self.client, self.count = client, 0
        with memfd(LEDGER_BYTES) as fd:
            self.ledger = mmap.mmap(fd, LEDGER_BYTES)
            self.set_header()
            client.call(enrol={"token": TOKEN}, fds=[fd])
        self.generation_fd = client.descriptors[-1]
        self.mapping = mmap.mmap(self.generation_fd, 8, prot=mmap.PROT_READ)

    @property
    def generation(self):
        return struct.unpack_from("=Q", self.mapping)[0]

    def ask(self, call, unwanted=(), timeout=None, only="", **fields):
        """`call` has a `message`, as RmsNorm does. Its buffers need not be this client's."""
        request = {"call": call.message(**fields), "unwanted": unwanted, "only": only}
        return self.client.call(ask_lease=request, timeout=timeout)

    def check(self, call, lease):
        request = {
            "call": call.message(),
            "override": lease.outcome.served_by,
            "variant": lease.variant,
        }
        return self.client.call(check_lease=request)

    def open_page(self):
        self.client.call(open_generation_page={})
        return self.client.descriptors[-1]

    def open_fault_file(self):
        self.client.call(open_fault_file={})
        self.fault_fd = self.client.descriptors[-1]

    def save_fault(self, index, class_id, fault):
        entry = FAULT_ENTRY.pack(0, fault, class_id, b"")
        os.pwrite(self.fault_fd, entry, 256 + index * FAULT_ENTRY.size)

    def set_header(self, token=TOKEN, count=None):
        HEADER.pack_into(self.ledger, 0, token, self.count if count is None else count)

    def record(self, lease, calls=0, leased=1, isolated=0, running=0, captured=0, fault=0, **texts):
        """Appends the record of a lease. `texts` are bytes to put in place of the lease's."""
        fields = {
            "class_id": lease.class_id.encode(),
            "override": lease.outcome.served_by.encode(),
            "variant": lease.variant.encode(),
            "shape_class": lease.shape_class.encode(),
        } | texts
        numbers = (calls, leased, isolated, running, captured, fault, 0)
        offset = HEADER.size + self.count * RECORD.size
        RECORD.pack_into(self.ledger, offset, *fields.values(), *numbers)
        self.count += 1
        self.set_header()


def enrolled(daemon, sizes=(5, 64), **options):
    """A new client's Holder, and an rms_norm call."""
    holder = Holder(daemon.connect())
    return holder, RmsNorm(holder.client, sizes, **options)


def route(lease):
    return lease.route, lease.outcome.served_by, lease.outcome.reason
