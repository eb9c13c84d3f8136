#include "daemon/roles/backend/cuda_primitives.h"

#include <sys/param.h>

#include "daemon/roles/backend/neighbour.h"

#define THREADS 512
#define BLOCKS_PER_MULTIPROCESSOR 8

extern const char check_kernels_image[], neighbour_image[];

enum kernel {
    FILL,
    DIGEST,
    COMPARE,
    DIRTY_SHARED_MEMORY,
    NEIGHBOUR_RUN,
    NEIGHBOUR_AWAIT_START,
    NEIGHBOUR_STOP,
    KERNEL_COUNT
};

/* The check kernels' results and the neighbour's state. */
struct results {
    struct digests digests;
    struct neighbour_state state;
    struct differences differences;
};

static CUfunction kernels[KERNEL_COUNT];
static CUmemLocation location;
static CUstream main_stream, side_stream;
static struct results *results;
static int multiprocessors, shared_bytes;
static unsigned neighbour_runs;
static CUresult first_failure;

/* Keeps the first error for `synchronize` to report. */
static void note(CUresult result)
{
    first_failure = first_failure ? first_failure : result;
}

static int synchronize(struct error *err)
{
    note(cuda.cuStreamSynchronize(main_stream));
    return cuda_check(first_failure, "checking a kernel's work", err);
}

static void launch(enum kernel kernel, CUstream stream, unsigned blocks, unsigned threads,
                   void **parameters)
{
    unsigned rows = kernel == DIGEST ? DIGEST_MAX_REGIONS : 1;
    unsigned shared = kernel == DIRTY_SHARED_MEMORY ? (unsigned)shared_bytes : 0;
    CUlaunchConfig config = {blocks, rows, 1, threads, 1, 1, shared, stream};

    note(cuda.cuLaunchKernelEx(&config, kernels[kernel], parameters, NULL));
}

static uint64_t free_bytes(void)
{
    size_t bytes = 0, total;

    note(cuda.cuMemGetInfo(&bytes, &total));
    return bytes;
}

static struct pages create_pages(uint64_t bytes)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = location};
    CUmemGenericAllocationHandle handle;

    return cuda.cuMemCreate(&handle, bytes, &properties, 0) ? (struct pages){0}
                                                            : (struct pages){handle, bytes};
}

static void release_pages(struct pages pages)
{
    if (pages.bytes)
        cuda.cuMemRelease(pages.handle);
}

static char *reserve(uint64_t bytes)
{
    CUdeviceptr address;

    if (cuda.cuMemAddressReserve(&address, bytes + 2 * UNMAPPED_BYTES, 0, 0, 0))
        return NULL;
    return cuda_pointer(address + UNMAPPED_BYTES);
}

/* A range that is partly mapped cannot be unmapped, so a failure is kept and ends the process. */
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
    cuda.cuMemUnmap((CUdeviceptr)address, bytes);
    cuda.cuMemAddressFree((CUdeviceptr)address - UNMAPPED_BYTES, bytes + 2 * UNMAPPED_BYTES);
}

static char *allocate(uint64_t bytes)
{
    struct pages pages = create_pages(bytes);
    char *address = pages.bytes ? reserve(bytes) : NULL;
    bool is_mapped = address && map(address, pages, 1);

    release_pages(pages);
    return is_mapped ? address : NULL;
}

static void set(void *to, int byte, uint64_t bytes)
{
    if (bytes)
        note(cuda.cuMemsetD8Async((CUdeviceptr)to, (unsigned char)byte, bytes, main_stream));
}

static void copy_within(void *to, const void *from, uint64_t bytes)
{
    if (bytes)
        note(cuda.cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, main_stream));
}

static void copy(void *to, const void *from, uint64_t bytes)
{
    copy_within(to, from, bytes);
    note(cuda.cuStreamSynchronize(main_stream));
}

/* Enough blocks to give a warp to each piece of these rows, or else to fill the GPU. */
static unsigned blocks_for(const struct ovd_layout *layout, int64_t rows)
{
    int64_t warps = rows * howmany(ovd_columns(layout), WARP_PIECE_COLUMNS);

    return (unsigned)MIN(warps / (THREADS / 32) + 1, multiprocessors * BLOCKS_PER_MULTIPROCESSOR);
}

static void fill(const struct fill_pattern *pattern, void *data)
{
    launch(FILL, main_stream, blocks_for(&pattern->layout, pattern->rows), THREADS,
           (void *[]){(void *)pattern, &data});
}

static void digest(const struct regions *regions, struct digests *digests)
{
    struct digests *on_device = &results->digests;

    set(on_device, 0, sizeof *on_device);
    launch(DIGEST, main_stream, DIGEST_CHUNKS, THREADS, (void *[]){(void *)regions, &on_device});
    copy(digests, on_device, sizeof *on_device);
}

static struct differences compare(const struct comparison *comparison)
{
    struct differences found = {0}, *on_device = &results->differences;

    set(on_device, 0, sizeof *on_device);
    launch(COMPARE, main_stream,
           blocks_for(&comparison->layout, comparison->end_row - comparison->first_row), THREADS,
           (void *[]){(void *)comparison, &on_device});
    copy(&found, on_device, sizeof *on_device);
    return found;
}

/* Each run of the neighbour has a different number of warps, to disturb scheduling differently. */
static void start_neighbour(struct region memory, double limit_us)
{
    struct neighbour_state *state = &results->state;
    unsigned blocks = (unsigned)multiprocessors, arrivals = ++neighbour_runs * blocks;
    unsigned shared_words = (unsigned)shared_bytes / 4,
             garbage = neighbour_runs % 2 ? ~0U : 0x7f7f7f7f;
    uint64_t words = memory.bytes / 8, limit_ns = (uint64_t)(limit_us * 1000);

    note(cuda.cuStreamSynchronize(main_stream));
    launch(DIRTY_SHARED_MEMORY, side_stream, blocks, THREADS, (void *[]){&shared_words, &garbage});
    launch(NEIGHBOUR_RUN, side_stream, blocks, 32 * (1 + neighbour_runs % 5),
           (void *[]){&state, &memory.at, &words, &neighbour_runs, &limit_ns});
    launch(NEIGHBOUR_AWAIT_START, main_stream, 1, 1, (void *[]){&state, &arrivals, &limit_ns});
}

static bool stop_neighbour(void)
{
    struct neighbour_state *state = &results->state;
    unsigned corrupted = 0;

    launch(NEIGHBOUR_STOP, main_stream, 1, 1, (void *[]){&state, &neighbour_runs});
    note(cuda.cuStreamSynchronize(side_stream));
    copy(&corrupted, &state->corrupted, sizeof corrupted);
    return !corrupted;
}

int cuda_primitives_open(CUdevice device, CUstream stream, struct error *err)
{
    static const char *const NAMES[] = {"fill",          "digest",
                                        "compare",       "dirty_shared_memory",
                                        "neighbour_run", "neighbour_await_start",
                                        "neighbour_stop"};
    CUmodule checks = NULL, neighbour = NULL;
    CUdeviceptr address = 0;

    location = (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
    main_stream = stream;
    note(cuda.cuStreamCreate(&side_stream, CU_STREAM_NON_BLOCKING));
    note(cuda.cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                                   device));
    note(cuda.cuDeviceGetAttribute(&shared_bytes,
                                   CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device));
    note(cuda.cuModuleLoadData(&checks, check_kernels_image));
    note(cuda.cuModuleLoadData(&neighbour, neighbour_image));
    for (int i = 0; i < KERNEL_COUNT; i++)
        note(cuda.cuModuleGetFunction(&kernels[i], i < DIRTY_SHARED_MEMORY ? checks : neighbour,
                                      NAMES[i]));
    note(cuda.cuFuncSetAttribute(kernels[DIRTY_SHARED_MEMORY],
                                 CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes));
    /*
     * A multiprocessor's split between cache and shared memory is fixed while it runs a block. So
     * the neighbour asks for the most shared memory, to leave room for the kernel under test.
     */
    note(cuda.cuFuncSetAttribute(kernels[NEIGHBOUR_RUN],
                                 CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                 CU_SHAREDMEM_CARVEOUT_MAX_SHARED));
    note(cuda.cuMemAlloc(&address, sizeof *results));
    results = cuda_pointer(address);
    set(results, 0, sizeof *results);
    return synchronize(err);
}

const struct primitives cuda_primitives = {
    .granule_bytes = PAGE_BYTES,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .create_pages = create_pages,
    .release_pages = release_pages,
    .reserve = reserve,
    .map = map,
    .unreserve = unreserve,
    .set = set,
    .copy = copy,
    .copy_within = copy_within,
    .fill = fill,
    .digest = digest,
    .compare = compare,
    .start_neighbour = start_neighbour,
    .stop_neighbour = stop_neighbour,
    .synchronize = synchronize,
};
