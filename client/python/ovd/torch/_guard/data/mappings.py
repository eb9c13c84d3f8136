"""Memory with unmapped addresses on both sides, on the host or a GPU."""

import ctypes
import functools
import mmap
import os
from ctypes import byref, c_char_p, c_int, c_long, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass

import torch

# An index that wraps at 32 bits, into elements of up to 8 bytes, lands within this distance.
_FENCE_BYTES = 17 << 30
# For a process whose address space is limited.
_NARROW_FENCE_BYTES = 16 << 20
# Mapping takes longer than a small case does, so this much is kept for reuse.
_IDLE_BYTES = 64 << 20
_IDLE_MAPPINGS = 64


@dataclass(frozen=True)
class Mapping:
    device: torch.device
    address: int
    size: int
    fence: int


class _Host:
    page_bytes = mmap.PAGESIZE

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._libc.mmap.restype = c_void_p
        self._libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
        self._libc.mprotect.argtypes = (c_void_p, c_size_t, c_int)
        self._libc.munmap.argtypes = (c_void_p, c_size_t)

    def reserve(self, size: int) -> int | None:
        address: int = self._libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        return None if address == c_void_p(-1).value else address

    def unreserve(self, address: int, size: int) -> None:
        if self._libc.munmap(address, size):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def map(self, address: int, size: int) -> bool:
        return not self._libc.mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)

    def unmap(self, address: int, size: int) -> None:
        """unreserve() frees the pages."""


class _Location(ctypes.Structure):
    """CUmemLocation"""

    _fields_ = (("type", c_int), ("id", c_int))


class _Properties(ctypes.Structure):
    """CUmemAllocationProp"""

    _fields_ = (
        ("type", c_int),
        ("requested_handle_types", c_int),
        ("location", _Location),
        ("win32_handle_meta_data", c_void_p),
        ("flags", ctypes.c_ubyte * 8),
    )


class _Access(ctypes.Structure):
    """CUmemAccessDesc"""

    _fields_ = (("location", _Location), ("flags", c_int))


class _Gpu:
    _OUT_OF_MEMORY = 2
    _PINNED = _ON_DEVICE = 1
    _READ_WRITE = 3

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._driver = ctypes.CDLL("libcuda.so.1")
        location = _Location(self._ON_DEVICE, device.index)
        self._properties = _Properties(type=self._PINNED, location=location)
        self._access = _Access(location, self._READ_WRITE)
        granularity = c_size_t()
        self._bind_context()
        self._call("cuMemGetAllocationGranularity", byref(granularity), byref(self._properties), 0)
        self.page_bytes = granularity.value

    def _bind_context(self) -> None:
        """A thread, such as autograd's, has no context until it calls the CUDA runtime."""
        torch.cuda.current_stream(self._device).query()

    def _call(self, function: str, *args: object) -> bool:
        """Returns False if memory ran out."""
        status = getattr(self._driver, function)(*args)
        if status not in (0, self._OUT_OF_MEMORY):
            text = c_char_p()
            self._driver.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()}, in {function}")
        return not status

    def reserve(self, size: int) -> int | None:
        self._bind_context()
        address, zero = c_uint64(), c_uint64(0)
        is_reserved = self._call(
            "cuMemAddressReserve", byref(address), c_size_t(size), zero, zero, zero
        )
        return address.value if is_reserved else None

    def unreserve(self, address: int, size: int) -> None:
        self._call("cuMemAddressFree", c_uint64(address), c_size_t(size))

    def map(self, address: int, size: int) -> bool:
        handle, start, length, zero = c_uint64(), c_uint64(address), c_size_t(size), c_uint64(0)
        if not self._call("cuMemCreate", byref(handle), length, byref(self._properties), zero):
            return False
        try:
            if not self._call("cuMemMap", start, length, zero, handle, zero):
                return False
        finally:
            # The memory lives on until it is unmapped.
            self._call("cuMemRelease", handle)
        if self._call("cuMemSetAccess", start, length, byref(self._access), c_size_t(1)):
            return True
        self.unmap(address, size)
        return False

    def unmap(self, address: int, size: int) -> None:
        self._bind_context()
        self._call("cuMemUnmap", c_uint64(address), c_size_t(size))


@functools.cache
def _system(device: torch.device) -> _Host | _Gpu:
    return _Gpu(device) if device.type == "cuda" else _Host()


_idle: list[Mapping] = []


def _map(device: torch.device, size: int) -> Mapping | None:
    system = _system(device)
    for fence in _FENCE_BYTES, _NARROW_FENCE_BYTES:
        if (start := system.reserve(size + 2 * fence)) is not None:
            if system.map(start + fence, size):
                return Mapping(device, start + fence, size, fence)
            system.unreserve(start, size + 2 * fence)
            break
    return None


def _unmap(mapping: Mapping) -> None:
    system = _system(mapping.device)
    system.unmap(mapping.address, mapping.size)
    system.unreserve(mapping.address - mapping.fence, mapping.size + 2 * mapping.fence)


def rounded(device: torch.device, size: int) -> int:
    """How much memory take() uses for `size` bytes."""
    page = _system(device).page_bytes
    return -(-size // page) * page


def take(device: torch.device, size: int) -> Mapping:
    """At least `size` bytes, with any contents. Raises torch.OutOfMemoryError."""
    size = rounded(device, size)
    for mapping in reversed(_idle):
        if mapping.size == size and mapping.device == device:
            _idle.remove(mapping)
            return mapping
    if device.type == "cuda" and size > _IDLE_BYTES:
        # Otherwise the worker would hold both this and the blocks that the reference has freed.
        torch.cuda.empty_cache()
    if made := _map(device, size):
        return made
    while _idle:
        _unmap(_idle.pop())
    if device.type == "cuda":
        torch.cuda.empty_cache()
    if made := _map(device, size):
        return made
    raise torch.OutOfMemoryError(f"{device} is out of memory: a trial cannot map {size} bytes")


def give_back(mapping: Mapping) -> None:
    """No kernel may still be using it: unmapping does not wait."""
    if mapping.size > _IDLE_BYTES:
        _unmap(mapping)
        return
    _idle.append(mapping)
    while len(_idle) > _IDLE_MAPPINGS or sum(idle.size for idle in _idle) > _IDLE_BYTES:
        _unmap(_idle.pop(0))
