#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>
#include <uv.h>

#include "base/file.h"
#include "daemon/roles/backend/neighbour.h"
#include "daemon/roles/backend/primitives.h"
#include "kernels/check/random.h"

static struct {
    pthread_t thread;
    struct region pasture;
    atomic_bool wanted, harmed;
} neighbour;

static struct error failure;

/* libuv's figure leaves out the page cache, which on a busy machine is most of what can be had. */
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

static char *allocate(uint64_t bytes)
{
    char *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (address == MAP_FAILED)
        return NULL;
    madvise(address, bytes, MADV_HUGEPAGE);
    return address;
}

static void release(char *address, uint64_t bytes)
{
    munmap(address, bytes);
}

static struct pages create(uint64_t bytes)
{
    struct error ignored;
    int fd = file_of_zeros(bytes, &ignored);

    return fd < 0 ? (struct pages){0} : (struct pages){(uint64_t)fd, bytes};
}

static void drop(struct pages pages)
{
    if (pages.bytes)
        close((int)pages.handle);
}

/* Where nothing is mapped over them, they read as zeros and take memory only once written. */
static char *reserve(uint64_t bytes)
{
    char *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    return address == MAP_FAILED ? NULL : address;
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

static bool screen(const struct screening *screening)
{
    bool doubted = false;

    for (long long row = screening->first_row; row < screening->end_row; row++) {
        for (long long tile = 0; tile < screen_tiles_per_row(screening); tile++) {
            screening->flags[row] |= (uint8_t)screen_doubts(screening, row, tile);
            doubted |= screening->flags[row];
        }
    }
    return doubted;
}

static void *graze(void *unused)
{
    volatile uint64_t *words = (uint64_t *)neighbour.pasture.at;

    for (uint64_t i = 0; neighbour.wanted; i = (i + 1) % (neighbour.pasture.bytes / 8)) {
        if (words[i] != PASTURE_WORD)
            neighbour.harmed = true;
        words[i] = PASTURE_WORD;
    }
    return unused;
}

static void crowd(struct region pasture, double life_us)
{
    (void)life_us;
    neighbour.pasture = pasture;
    neighbour.wanted = true;

    int rc = pthread_create(&neighbour.thread, NULL, graze, NULL);
    if (rc) {
        neighbour.wanted = false;
        error_format(&failure, ERR_SYSTEM, "cannot start a thread: %s", strerror(rc));
    }
}

static bool disperse(void)
{
    if (atomic_exchange(&neighbour.wanted, false))
        pthread_join(neighbour.thread, NULL);
    return !neighbour.harmed;
}

static int trouble(struct error *err)
{
    if (failure.code)
        *err = failure;
    return failure.code;
}

const struct instruments instruments_host = {
    256 << 10, free_bytes, allocate, release,  create,           drop,
    reserve,   map,        release,  set,      random_move_here, random_paint_here,
    digest,    screen,     crowd,    disperse, trouble};
