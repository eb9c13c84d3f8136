#include "client/lib/lease/fault_log.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* How many entries a thread and class may choose from. If all are taken, the first is reused. */
#define PROBES 8

/*
 * The thread's id and its robust list. libovd may use the list's `list_op_pending`, because the C
 * library sets that only while it locks or unlocks a robust mutex.
 */
static _Thread_local struct thread {
    uint32_t id; /* 0 until both have been looked up */
    struct robust_list_head *robust;
} this_thread;

static void forget_entries(struct fault_log *log)
{
    for (size_t i = 0; i < FAULT_FILE_THREAD_ENTRIES; i++)
        atomic_store_explicit(&log->hashes[i], 0, memory_order_relaxed);
}

void fault_log_open(struct fault_log *log, int fd)
{
    struct fault_file *old = log->mapping;
    void *mapping =
        mmap(old, sizeof *old, PROT_READ | PROT_WRITE, MAP_SHARED | (old ? MAP_FIXED : 0), fd, 0);

    if (mapping == MAP_FAILED) {
        close(fd);
        return;
    }
    if (old)
        close(log->fd);
    forget_entries(log);
    log->fd = fd;
    log->mapping = mapping;
}

void fault_log_clear(struct fault_log *log)
{
    if (!log->mapping)
        return;
    munmap(log->mapping, sizeof(struct fault_file));
    close(log->fd);
    log->mapping = NULL;
}

void fault_log_inherit(void)
{
    this_thread.id = 0;
}

static bool write_entry(const struct fault_log *log, size_t index,
                        const struct ledger_record *record, uint32_t thread, uint32_t fault)
{
    struct fault_entry entry = {thread, fault};
    size_t at = offsetof(struct fault_file, entries) + index * sizeof entry;

    memcpy(entry.class_id, record->class_id, sizeof entry.class_id);
    memcpy(entry.shape_class, record->shape_class, sizeof entry.shape_class);
    return pwrite(log->fd, &entry, sizeof entry, (off_t)at) == sizeof entry;
}

/* The result is never 0, which marks a free entry. */
static uint64_t hash_of(const struct ledger_record *record, uint32_t thread)
{
    const uint64_t odd = UINT64_C(0x9e3779b97f4a7c15);
    uint64_t halves[2];

    memcpy(halves, record->class_id, sizeof halves);
    return ((halves[0] * odd ^ halves[1]) * odd ^ thread) * odd | 1;
}

/* The index of the entry with this hash, or else of the entry in which to write it. */
static size_t find_entry(const struct fault_log *log, uint64_t hash)
{
    size_t first = (hash >> 48) % FAULT_FILE_THREAD_ENTRIES;

    for (size_t i = 0; i < PROBES; i++) {
        size_t index = (first + i) % FAULT_FILE_THREAD_ENTRIES;
        uint64_t found = log->hashes[index];

        if (found == hash || !found)
            return index;
    }
    return first;
}

/* The two slow paths are kept out of line, so that a call pays nothing for them. */
__attribute__((noinline)) static struct thread look_up_thread(void)
{
    this_thread.id = (uint32_t)gettid();
    syscall(SYS_get_robust_list, 0, &this_thread.robust, &(size_t){0});
    return this_thread;
}

__attribute__((noinline)) static size_t take_entry(struct fault_log *log, pthread_mutex_t *lock,
                                                   const struct ledger_record *record,
                                                   uint64_t hash)
{
    pthread_mutex_lock(lock);
    size_t index = find_entry(log, hash);
    /* A write that fails is not tried again, or a full disk would slow every call. */
    write_entry(log, index, record, this_thread.id, 0);
    log->hashes[index] = hash;
    pthread_mutex_unlock(lock);
    return index;
}

struct robust_list_head *fault_log_enter(struct fault_log *log, pthread_mutex_t *lock,
                                         const struct ledger_record *record)
{
    struct fault_file *mapping = log->mapping;
    struct thread thread = this_thread;

    if (!thread.id)
        thread = look_up_thread();
    if (!mapping || !thread.robust)
        return NULL;

    uint64_t hash = hash_of(record, thread.id);
    size_t index = find_entry(log, hash);
    if (log->hashes[index] != hash)
        index = take_entry(log, lock, record, hash);

    char *futex = (char *)&mapping->entries[index].thread;
    thread.robust->list_op_pending = (struct robust_list *)(futex - thread.robust->futex_offset);
    return thread.robust;
}

bool fault_log_save(const struct fault_log *log, const struct ledger *ledger, size_t index,
                    uint32_t fault)
{
    const struct ledger_record *record = &ledger->records[index];

    return log->mapping && write_entry(log, FAULT_FILE_THREAD_ENTRIES + index, record, 0, fault);
}

uint32_t fault_log_read(const struct fault_log *log, size_t index)
{
    size_t at = offsetof(struct fault_file, entries) +
                (FAULT_FILE_THREAD_ENTRIES + index) * sizeof(struct fault_entry);
    struct fault_entry entry;

    if (!log->mapping || pread(log->fd, &entry, sizeof entry, (off_t)at) != sizeof entry)
        return 0;
    return entry.fault;
}
