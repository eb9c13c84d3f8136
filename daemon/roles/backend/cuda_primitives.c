#include "daemon/roles/backend/cuda_primitives.h"

#include "daemon/roles/backend/neighbour.h"
#include "kernels/launch/cuda_vmm.h"

#define THREADS 512
#define BLOCKS_PER_MULTIPROCESSOR 8

extern const char check_kernels_image[], neighbour_image[];

enum kernel { PAINT, DIGEST, SCREEN, LITTER, GRAZE, AWAIT, DISMISS, KERNEL_COUNT };

/* In device memory. */
struct readings {
    struct digests digests;
    struct neighbourhood place;
    int doubted;
};

static CUfunction kernels[KERNEL_COUNT];
static CUmemLocation location;
static CUstream main_stream, side_stream;
static struct readings *readings;
static int multiprocessors, shared_bytes;
static unsigned visits;
static CUresult first_failure;

static void note(CUresult result)
{
    first_failure = first_failure ? first_failure : result;
}

static int trouble(struct error *err)
{
    note(cuda.cuStreamSynchronize(main_stream));
    return cuda_check(first_failure, "checking a kernel's work", err);
}

static void launch(enum kernel kernel, CUstream stream, unsigned blocks, unsigned threads,
                   void **parameters)
{
    CUlaunchConfig config = {
        blocks, kernel == DIGEST ? DIGEST_MAX_REGIONS : 1,     1,     threads, 1,
        1,      kernel == LITTER ? (unsigned)shared_bytes : 0, stream};

    note(cuda.cuLaunchKernelEx(&config, kernels[kernel], parameters, NULL));
}

static uint64_t free_bytes(void)
{
    size_t bytes = 0, total;

    note(cuda.cuMemGetInfo(&bytes, &total));
    return bytes;
}

static char *allocate(uint64_t bytes)
{
    CUdeviceptr address;

    return cuda.cuMemAlloc(&address, bytes) ? NULL : cuda_pointer(address);
}

static void release(char *address, uint64_t bytes)
{
    (void)bytes;
    cuda.cuMemFree((CUdeviceptr)address);
}

static struct pages create(uint64_t bytes)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = location};
    CUmemGenericAllocationHandle handle;

    return cuda.cuMemCreate(&handle, bytes, &properties, 0) ? (struct pages){0}
                                                            : (struct pages){handle, bytes};
}

static void drop(struct pages pages)
{
    if (pages.bytes)
        cuda.cuMemRelease(pages.handle);
}

static char *reserve(uint64_t bytes)
{
    CUdeviceptr address;

    return cuda.cuMemAddressReserve(&address, bytes, 0, 0, 0) ? NULL : cuda_pointer(address);
}

/* A range that is partly mapped cannot be unmapped, so a failure here ends the process. */
static bool map(char *address, struct pages pages, uint64_t repeats)
{
    CUmemAccessDesc access = {location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};

    for (uint64_t i = 0; i < repeats; i++)
        note(
            cuda.cuMemMap((CUdeviceptr)address + i * pages.bytes, pages.bytes, 0, pages.handle, 0));
    note(cuda.cuMemSetAccess((CUdeviceptr)address, repeats * pages.bytes, &access, 1));
    return !first_failure;
}

/* Unlike cuMemFree, unmapping does not wait for the kernels that use the memory. */
static void unreserve(char *address, uint64_t bytes)
{
    note(cuda.cuStreamSynchronize(main_stream));
    cuda_vmm_unmap((CUdeviceptr)address, bytes);
}

static void set(void *to, int byte, uint64_t bytes)
{
    if (bytes)
        note(cuda.cuMemsetD8Async((CUdeviceptr)to, (unsigned char)byte, bytes, main_stream));
}

static void move(void *to, const void *from, uint64_t bytes)
{
    if (bytes)
        note(cuda.cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, main_stream));
    note(cuda.cuStreamSynchronize(main_stream));
}

static void paint(const struct stroke *stroke, void *data)
{
    launch(PAINT, main_stream, (unsigned)multiprocessors * BLOCKS_PER_MULTIPROCESSOR, THREADS,
           (void *[]){(void *)stroke, &data});
}

static void digest(const struct regions *regions, struct digests *digests)
{
    struct digests *there = &readings->digests;

    set(there, 0, sizeof *there);
    launch(DIGEST, main_stream, DIGEST_CHUNKS, THREADS, (void *[]){(void *)regions, &there});
    move(digests, there, sizeof *there);
}

static bool screen(const struct screening *screening)
{
    int doubted = 0, *there = &readings->doubted;

    set(there, 0, sizeof *there);
    launch(SCREEN, main_stream, (unsigned)multiprocessors * BLOCKS_PER_MULTIPROCESSOR, THREADS,
           (void *[]){(void *)screening, &there});
    move(&doubted, there, sizeof *there);
    return doubted;
}

/* Each visit has another number of warps, so that it upsets the schedulers differently. */
static void crowd(struct region pasture, double life_us)
{
    struct neighbourhood *place = &readings->place;
    unsigned blocks = (unsigned)multiprocessors, arrivals = ++visits * blocks;
    unsigned shared_words = (unsigned)shared_bytes / 4, rubbish = visits % 2 ? ~0U : 0x7f7f7f7f;
    uint64_t words = pasture.bytes / 8, life_ns = (uint64_t)(life_us * 1000);

    note(cuda.cuStreamSynchronize(main_stream));
    launch(LITTER, side_stream, blocks, THREADS, (void *[]){&shared_words, &rubbish});
    launch(GRAZE, side_stream, blocks, 32 * (1 + visits % 5),
           (void *[]){&place, &pasture.at, &words, &visits, &life_ns});
    launch(AWAIT, main_stream, 1, 1, (void *[]){&place, &arrivals, &life_ns});
}

static bool disperse(void)
{
    struct neighbourhood *place = &readings->place;
    unsigned harmed = 0;

    launch(DISMISS, main_stream, 1, 1, (void *[]){&place, &visits});
    note(cuda.cuStreamSynchronize(side_stream));
    move(&harmed, &place->harmed, sizeof harmed);
    return !harmed;
}

int cuda_instruments_open(CUdevice device, CUstream stream, struct error *err)
{
    static const char *const NAMES[] = {"paint", "digest", "screen", "litter",
                                        "graze", "await",  "dismiss"};
    CUmodule probes = NULL, neighbour = NULL;
    CUdeviceptr address = 0;

    location = (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
    main_stream = stream;
    note(cuda.cuStreamCreate(&side_stream, CU_STREAM_NON_BLOCKING));
    note(cuda.cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                                   device));
    note(cuda.cuDeviceGetAttribute(&shared_bytes,
                                   CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device));
    note(cuda.cuModuleLoadData(&probes, check_kernels_image));
    note(cuda.cuModuleLoadData(&neighbour, neighbour_image));
    for (int i = 0; i < KERNEL_COUNT; i++)
        note(cuda.cuModuleGetFunction(&kernels[i], i < LITTER ? probes : neighbour, NAMES[i]));
    note(cuda.cuFuncSetAttribute(kernels[LITTER], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                 shared_bytes));
    /* A multiprocessor's split between cache and shared memory is fixed while it has a block. */
    note(cuda.cuFuncSetAttribute(kernels[GRAZE], CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                 CU_SHAREDMEM_CARVEOUT_MAX_SHARED));
    note(cuda.cuMemAlloc(&address, sizeof *readings));
    readings = cuda_pointer(address);
    set(readings, 0, sizeof *readings);
    return trouble(err);
}

const struct instruments instruments_cuda = {
    256 << 20, free_bytes, allocate, release, create, drop,  reserve,  map,    unreserve,
    set,       move,       paint,    digest,  screen, crowd, disperse, trouble};
