#include "kernels/launch/cuda_vmm.h"

static CUmemLocation location_of(CUdevice device)
{
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
}

int cuda_vmm_create(CUdevice device, uint64_t *bytes, int *fd, struct error *err)
{
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = location_of(device),
    };
    CUmemGenericAllocationHandle handle;
    size_t granule;
    int rc = cuda_check(
        cuda.cuMemGetAllocationGranularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
        "cuMemGetAllocationGranularity", err);

    if (rc)
        return rc;
    *bytes = (*bytes + granule - 1) / granule * granule;
    rc = cuda_check(cuda.cuMemCreate(&handle, *bytes, &properties, 0), "cuMemCreate", err);
    if (rc)
        return rc;
    rc = cuda_check(
        cuda.cuMemExportToShareableHandle(fd, handle, properties.requestedHandleTypes, 0),
        "cuMemExportToShareableHandle", err);
    cuda.cuMemRelease(handle);
    return rc;
}

int cuda_vmm_map(CUdevice device, int fd, uint64_t bytes, CUdeviceptr *address, struct error *err)
{
    CUmemAccessDesc access = {location_of(device), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes a descriptor as a pointer. */
    void *shareable = (void *)(intptr_t)fd;
    int rc = cuda_check(cuda.cuMemImportFromShareableHandle(
                            &handle, shareable, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
                        "cuMemImportFromShareableHandle", err);

    if (rc)
        return rc;
    rc = cuda_check(cuda.cuMemAddressReserve(address, bytes, 0, 0, 0), "cuMemAddressReserve", err);
    if (rc)
        goto done;
    rc = cuda_check(cuda.cuMemMap(*address, bytes, 0, handle, 0), "cuMemMap", err);
    if (rc) {
        cuda.cuMemAddressFree(*address, bytes);
        goto done;
    }
    rc = cuda_check(cuda.cuMemSetAccess(*address, bytes, &access, 1), "cuMemSetAccess", err);
    if (rc)
        cuda_vmm_unmap(*address, bytes);
done:
    /* The mapping holds a reference of its own. */
    cuda.cuMemRelease(handle);
    return rc;
}

void cuda_vmm_unmap(CUdeviceptr address, uint64_t bytes)
{
    cuda.cuMemUnmap(address, bytes);
    cuda.cuMemAddressFree(address, bytes);
}
