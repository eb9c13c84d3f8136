"""Just enough of the CUDA driver to find a GPU, and to share memory with the daemon."""

import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import numpy as np

POSIX_FILE_DESCRIPTOR = 1
PINNED = 1
ON_DEVICE = 1
READ_WRITE = 3
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76


class AllocationProp(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", c_int * 2),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def call(name, *args):
    result = getattr(driver(), name)(*args)
    if result:
        raise OSError(f"{name} failed with error {result}")


@functools.cache
def has_gpu():
    try:
        call("cuInit", 0)
    except OSError:
        return False
    return True


@functools.cache
def sm():
    """Of the first GPU: 90 for sm_90."""
    device, major, minor = c_int(), c_int(), c_int()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), 0)
    call("cuDeviceGetAttribute", byref(major), CAPABILITY_MAJOR, device)
    call("cuDeviceGetAttribute", byref(minor), CAPABILITY_MINOR, device)
    return 10 * major.value + minor.value


@functools.cache
def first_device():
    """Makes its context current in the calling thread, which must be the main one."""
    device, context = c_int(), c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), 0)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxSetCurrent", context)
    return device.value


def allocate(size):
    """Device memory of this process's own: its descriptor and its rounded size."""
    prop = AllocationProp(PINNED, POSIX_FILE_DESCRIPTOR, (ON_DEVICE, first_device()))
    granule, handle, fd = c_size_t(), c_uint64(), c_int()
    call("cuMemGetAllocationGranularity", byref(granule), byref(prop), 0)
    size += -size % granule.value
    call("cuMemCreate", byref(handle), c_size_t(size), byref(prop), c_uint64(0))
    call("cuMemExportToShareableHandle", byref(fd), handle, POSIX_FILE_DESCRIPTOR, c_uint64(0))
    call("cuMemRelease", handle)
    return fd.value, size


class DeviceMemory:
    """A mapping of a VMM descriptor."""

    def __init__(self, fd, size):
        access = (c_int * 3)(ON_DEVICE, first_device(), READ_WRITE)
        handle, zero = c_uint64(), c_uint64(0)
        self.address, self.size = c_uint64(), c_size_t(size)
        call("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), POSIX_FILE_DESCRIPTOR)
        call("cuMemAddressReserve", byref(self.address), self.size, zero, zero, zero)
        call("cuMemMap", self.address, self.size, zero, handle, zero)
        call("cuMemSetAccess", self.address, self.size, access, c_size_t(1))
        call("cuMemRelease", handle)

    def read(self, size, offset=0):
        data, source = np.empty(size, np.uint8), c_uint64(self.address.value + offset)
        call("cuMemcpyDtoH_v2", c_void_p(data.ctypes.data), source, c_size_t(size))
        return data

    def write(self, data, offset=0):
        to = c_uint64(self.address.value + offset)
        call("cuMemcpyHtoD_v2", to, c_void_p(data.ctypes.data), c_size_t(data.nbytes))
        # A copy from pageable memory may return before the data has arrived.
        call("cuCtxSynchronize")

    def close(self):
        call("cuMemUnmap", self.address, self.size)
        call("cuMemAddressFree", self.address, self.size)
