"""The daemon's databases as plain keys and values, through the LMDB library that it links."""

import contextlib
import ctypes
from ctypes import byref, c_char_p, c_size_t, c_uint, c_void_p

NEXT = 8
NOT_FOUND = -30798


class Value(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("data", c_void_p))

    @classmethod
    def of(cls, data):
        return cls(len(data), ctypes.cast(c_char_p(data), c_void_p))

    def __bytes__(self):
        return ctypes.string_at(self.data, self.size)


@contextlib.contextmanager
def _transaction(folder):
    lmdb, env, txn, table = ctypes.CDLL("liblmdb.so.0"), c_void_p(), c_void_p(), c_uint()
    assert not lmdb.mdb_env_create(byref(env))
    try:
        assert not lmdb.mdb_env_open(env, bytes(folder), 0, 0o600)
        assert not lmdb.mdb_txn_begin(env, None, 0, byref(txn))
        assert not lmdb.mdb_dbi_open(txn, None, 0, byref(table))
        yield lmdb, txn, table
        assert not lmdb.mdb_txn_commit(txn)
    finally:
        lmdb.mdb_env_close(env)


def read(folder):
    records, cursor, key, value = {}, c_void_p(), Value(), Value()
    with _transaction(folder) as (lmdb, txn, table):
        assert not lmdb.mdb_cursor_open(txn, table, byref(cursor))
        while not (status := lmdb.mdb_cursor_get(cursor, byref(key), byref(value), NEXT)):
            records[bytes(key).decode()] = bytes(value)
        assert status == NOT_FOUND
    return records


def write(folder, records):
    with _transaction(folder) as (lmdb, txn, table):
        for name, value in records.items():
            key = name.encode()
            assert not lmdb.mdb_put(txn, table, byref(Value.of(key)), byref(Value.of(value)), 0)
