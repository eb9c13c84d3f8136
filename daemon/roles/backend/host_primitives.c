#include "daemon/roles/backend/host_primitives.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>
#include <uv.h>

#include "base/file.h"
#include "daemon/roles/backend/host_compare.h"
#include "daemon/roles/backend/neighbour.h"
#include "kernels/check/random.h"

static struct {
    pthread_t thread;
    struct region memory;
    atomic_bool running, corrupted;
} neighbour;

static struct error failure;

/*
 * Reads MemAvailable. libuv's figure leaves out the page cache, which on a busy machine is most of
 * the memory that can be had.
 */
static uint64_t free_bytes(void)
{
    uint64_t limit = uv_get_constrained_memory(), bytes = 0;
    FILE *file = fopen("/proc/meminfo", "re");
    char line[128];

    while (file && fgets(line, sizeof line, file)) {
        if (strncmp(line, "MemAvailable:", strlen("MemAvailable:")) == 0)
            bytes = strtoumax(strchr(line, ' '), NULL, 10) * 1024;
    }
    if (file)
        fclose(file);
    return limit && limit < bytes ? limit : bytes;
}

static void unreserve(char *address, uint64_t bytes)
{
    munmap(address - UNMAPPED_BYTES, bytes + 2 * UNMAPPED_BYTES);
}

/* Addresses with nothing mapped over them read as zeros, and take memory only once written. */
static char *reserve(uint64_t bytes)
{
    char *range = mmap(NULL, bytes + 2 * UNMAPPED_BYTES, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    if (range == MAP_FAILED)
        return NULL;
    if (!mprotect(range + UNMAPPED_BYTES, bytes, PROT_READ | PROT_WRITE))
        return range + UNMAPPED_BYTES;
    unreserve(range + UNMAPPED_BYTES, bytes);
    return NULL;
}

static char *allocate(uint64_t bytes)
{
    char *address = reserve(bytes);

    if (address)
        madvise(address, bytes, MADV_HUGEPAGE);
    return address;
}

static struct pages create_pages(uint64_t bytes)
{
    struct error ignored;
    int fd = file_of_zeros(bytes, &ignored);

    return fd < 0 ? (struct pages){0} : (struct pages){(uint64_t)fd, bytes};
}

static void release_pages(struct pages pages)
{
    if (pages.bytes)
        close((int)pages.handle);
}

static bool map(char *address, struct pages pages, uint64_t repeats)
{
    for (uint64_t i = 0; i < repeats; i++) {
        if (mmap(address + i * pages.bytes, pages.bytes, PROT_READ | PROT_WRITE,
                 MAP_SHARED | MAP_FIXED, (int)pages.handle, 0) == MAP_FAILED)
            return false;
    }
    return true;
}

static void set(void *to, int byte, uint64_t bytes)
{
    memset(to, byte, bytes);
}

static void digest(const struct regions *regions, struct digests *digests)
{
    for (int i = 0; i < DIGEST_MAX_REGIONS; i++) {
        const struct region region = regions->each[i];
        for (uint64_t chunk = 0, word = 0; chunk < DIGEST_CHUNKS; chunk++) {
            uint64_t sum = 0;
            for (uint64_t end = digest_chunk_start(&region, chunk + 1); word < end; word++)
                sum += digest_term(&region, word);
            digests->of[i][chunk] = sum;
        }
    }
}

static void *neighbour_run(void *unused)
{
    volatile uint64_t *words = (uint64_t *)neighbour.memory.at;

    for (uint64_t i = 0; neighbour.running; i = (i + 1) % (neighbour.memory.bytes / 8)) {
        if (words[i] != NEIGHBOUR_WORD)
            neighbour.corrupted = true;
        words[i] = NEIGHBOUR_WORD;
    }
    return unused;
}

static void start_neighbour(struct region memory, double limit_us)
{
    (void)limit_us;
    neighbour.memory = memory;
    neighbour.running = true;

    int rc = pthread_create(&neighbour.thread, NULL, neighbour_run, NULL);
    if (rc) {
        neighbour.running = false;
        error_format(&failure, ERR_SYSTEM, "cannot start a thread: %s", strerror(rc));
    }
}

static bool stop_neighbour(void)
{
    if (atomic_exchange(&neighbour.running, false))
        pthread_join(neighbour.thread, NULL);
    return !neighbour.corrupted;
}

static int synchronize(struct error *err)
{
    if (failure.code)
        *err = failure;
    return failure.code;
}

const struct primitives host_primitives = {
    .granule_bytes = 64 << 10,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .create_pages = create_pages,
    .release_pages = release_pages,
    .reserve = reserve,
    .map = map,
    .unreserve = unreserve,
    .set = set,
    .copy = random_host_copy,
    .copy_within = random_host_copy,
    .fill = random_host_fill,
    .digest = digest,
    .compare = host_compare,
    .start_neighbour = start_neighbour,
    .stop_neighbour = stop_neighbour,
    .synchronize = synchronize,
};
