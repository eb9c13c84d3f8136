/* Each page of a store is damaged in turn, in several ways, and a write is cut off at each step. */
#include <fcntl.h>
#include <lmdb.h>
#include <signal.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/text.h"
#include "daemon/roles/roles.h"
#include "daemon/roles/store/database_io.h"
#include "daemon/store/disk_copy.h"
#include "daemon/store/store.h"
#include "daemon/store/store_child.h"
#include "proto/frame.h"
#include "unit.h"

#define RECORDS 60
#define SECTOR_BYTES 512
#define LONG_NOTE_BYTES 9000 /* takes overflow pages */
#define LIFTED 7             /* this record is removed again */
#define CRASH_VARIABLE "OVD_TEST_STEPS_BEFORE_CRASH"

struct file {
    char *data;
    size_t size;
};

static char state_folder[32], folder[64], data_path[96], witness_path[96];
static size_t page_bytes;
/* data.mdb as it was left, one commit before that, and some commits before. */
static struct file latest, previous, early, witness;

/* The linker sends the store's calls here. In the child, the chosen step kills both processes. */
static void step(void)
{
    static long steps;
    const char *limit = getenv(CRASH_VARIABLE);

    if (limit && steps++ == strtol(limit, NULL, 10)) {
        kill(getppid(), SIGKILL);
        raise(SIGKILL);
    }
}

#define STEP(name, parameters, arguments) \
    int __real_##name parameters;         \
    int __wrap_##name parameters;         \
    int __wrap_##name parameters          \
    {                                     \
        step();                           \
        return __real_##name arguments;   \
    }

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
STEP(mdb_txn_commit, (MDB_txn * txn), (txn))
STEP(mdb_env_sync, (MDB_env * env, int force), (env, force))
STEP(renameat, (int from, const char *old, int to, const char *new), (from, old, to, new))
STEP(fsync, (int fd), (fd))
STEP(file_write_all, (int fd, const void *data, size_t size), (fd, data, size))
STEP(fdatasync, (int fd), (fd))
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static struct file read_file(const char *path)
{
    struct file file;
    struct error err;

    assert_int_equal(file_read(path, 16 << 20, &file.data, &file.size, &err), 0);
    return file;
}

/* In place, as damage is. */
static void write_file(const char *path, struct file file)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

    assert_false(fd < 0 || file_write_all(fd, file.data, file.size) ||
                 ftruncate(fd, (off_t)file.size) || close(fd));
}

/* The message lasts until the next call. Ids are scattered, so that writes touch many pages. */
static Ovd__Denial *example(unsigned number)
{
    static char id[STORE_ID_BYTES], note[LONG_NOTE_BYTES + 1];
    static Ovd__Denial denial = OVD__DENIAL__INIT;
    size_t length = number % 29 == 3 ? LONG_NOTE_BYTES : 300;

    snprintf(id, sizeof id, "%08x%08x", number * 2654435761U, number);
    memset(note, 'a' + (int)(number % 26), length);
    note[length] = '\0';
    denial.id = id;
    denial.detail = note;
    return &denial;
}

static struct record *example_record(unsigned number)
{
    const Ovd__Denial *denial = example(number);
    struct record *record = record_new(denial->id, NULL, ovd__denial__get_packed_size(denial));

    ovd__denial__pack(denial, record->packed);
    return record;
}

static void ignore(void *context)
{
    (void)context;
}

static int open_store(struct store **store, struct error *err)
{
    return store_open(uv_default_loop(), state_folder, &store_denials, ignore, NULL, store, err);
}

static void await_disk(struct store *store)
{
    while (store_busy_until_ns(store))
        uv_run(uv_default_loop(), UV_RUN_ONCE);
}

static void add(struct store *store, unsigned number)
{
    Ovd__Denial *denial = example(number);

    store_put(store, denial->id, &denial->base, true);
}

static void count_record(void *count, const char *id, const uint8_t *packed, size_t size)
{
    (void)id, (void)packed, (void)size;
    ++*(unsigned *)count;
}

static bool holds_exactly(struct store *store, unsigned total)
{
    unsigned count = 0;
    bool whole = true;

    for (unsigned i = 0; i < total; i++) {
        Ovd__Denial *found = store_get(store, example(i)->id);
        whole &= i == LIFTED ? !found : found && strcmp(found->detail, example(i)->detail) == 0;
        frame_free(found);
    }
    store_visit(store, count_record, &count);
    return whole && count == total - 1;
}

static void assert_disk_holds(unsigned total, const char *label)
{
    struct store *store;
    struct error err;

    if (store_open(NULL, state_folder, &store_denials, NULL, NULL, &store, &err))
        fail_msg("%s: %s", label, err.message);
    if (!holds_exactly(store, total))
        fail_msg("%s: the disk has other records than were written", label);
    store_close(store);
}

/* In place, as a daemon's later writes are, so that the file has free pages and two commits. */
static void commit_in_format_2(unsigned first, unsigned end)
{
    struct table changes = {0}, loaded = {0};
    char news[ERROR_MESSAGE_BYTES];
    struct disk_copy disk;
    struct error err;

    for (unsigned i = first; i < end; i++)
        table_put(&changes, example_record(i));
    if (first > LIFTED) {
        struct record *removal = record_new(example(LIFTED)->id, NULL, 0);
        removal->is_removal = true;
        table_put(&changes, removal);
    }
    disk_copy_init(&disk, state_folder, &store_denials);
    disk.has_tried_rewrite = true;
    assert_false(first ? disk_copy_load(&disk, &loaded, &err) ||
                             disk_copy_update(&disk, changes.list, false, &err)
                       : disk_copy_rewrite(&disk, changes.list, news, &err));
    disk_copy_clear(&disk);
    table_clear(&loaded);
    table_clear(&changes);
}

static void commit_in_format_1(unsigned first, unsigned end)
{
    static uint8_t packed[2 * LONG_NOTE_BYTES];
    MDB_env *env = NULL;
    MDB_txn *txn = NULL;
    MDB_dbi table = 0;
    MDB_stat tree;

    mkdir(folder, 0700);
    assert_false(mdb_env_create(&env) || mdb_env_open(env, folder, 0, 0600) ||
                 mdb_txn_begin(env, NULL, 0, &txn) || mdb_dbi_open(txn, NULL, 0, &table) ||
                 mdb_put(txn, table, &(MDB_val){7, "~format"}, &(MDB_val){1, "1"}, 0));
    for (unsigned i = first; i < end; i++) {
        MDB_val value = {ovd__denial__pack(example(i), packed), packed};
        assert_false(mdb_put(txn, table, &(MDB_val){STORE_ID_DIGITS, example(i)->id}, &value, 0));
    }
    if (first > LIFTED)
        mdb_del(txn, table, &(MDB_val){STORE_ID_DIGITS, example(LIFTED)->id}, NULL);
    assert_false(mdb_txn_commit(txn) || mdb_env_stat(env, &tree));
    mdb_env_close(env);
    page_bytes = tree.ms_psize;
}

static void assert_has_every_kind_of_page(void)
{
    MDB_env *env = NULL;
    MDB_stat tree = {0};

    assert_false(mdb_env_create(&env) || mdb_env_open(env, folder, MDB_RDONLY | MDB_NOLOCK, 0) ||
                 mdb_env_stat(env, &tree));
    mdb_env_close(env);
    assert_true(tree.ms_branch_pages && tree.ms_overflow_pages);
    page_bytes = tree.ms_psize;
}

static void fill(void (*commit)(unsigned first, unsigned end))
{
    commit(0, RECORDS - 20);
    commit(RECORDS - 20, RECORDS - 10);
    early = read_file(data_path);
    commit(RECORDS - 10, RECORDS - 1);
    previous = read_file(data_path);
    commit(RECORDS - 1, RECORDS);
    latest = read_file(data_path);
    if (commit == commit_in_format_2)
        witness = read_file(witness_path);
    assert_has_every_kind_of_page();
}

static void restore(void)
{
    file_remove_tree(folder);
    assert_false(mkdir(folder, 0700));
    write_file(data_path, latest);
    if (witness.data)
        write_file(witness_path, witness);
}

static int set_up(void **state)
{
    (void)state;
    /* In memory where that is possible, as thousands of syncs would take minutes on some disks. */
    text_copy(state_folder, sizeof state_folder,
              access("/dev/shm", W_OK) ? P_tmpdir "/ovd-unit-XXXXXX" : "/dev/shm/ovd-unit-XXXXXX");
    if (!mkdtemp(state_folder))
        return 1;
    snprintf(folder, sizeof folder, "%s/denials", state_folder);
    snprintf(data_path, sizeof data_path, "%s/" DATABASE_FILE, folder);
    snprintf(witness_path, sizeof witness_path, "%s/" DATABASE_WITNESS_FILE, folder);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    free(latest.data);
    free(previous.data);
    free(early.data);
    free(witness.data);
    latest = previous = early = witness = (struct file){0};
    file_remove_tree(state_folder);
    return 0;
}

/* Format 1 has no checksums, so it can be held only to those before RANDOM. */
enum damage {
    ZEROED,
    ZEROED_SECTOR,
    CUT_BEFORE,
    CUT_WITHIN,
    RANDOM,
    RANDOM_SECTOR,
    BIT_IN_HEADER,
    BIT_ANYWHERE,
    OTHER_PAGE,
    PREVIOUS_VERSION,
    EARLY_VERSION,
    DAMAGES
};

static void copy_page(char *to, struct file from, size_t page)
{
    if ((page + 1) * page_bytes <= from.size)
        memcpy(to, from.data + page * page_bytes, page_bytes);
}

/* The same damage for the same arguments. */
static void damage(size_t page, enum damage how, unsigned round)
{
    uint32_t seed[randombytes_SEEDBYTES / 4] = {(uint32_t)page, how, round};
    uint32_t *noise = alloc_zeroed(page_bytes, 1);
    struct file file = {memcpy(alloc_zeroed(latest.size, 1), latest.data, latest.size),
                        latest.size};
    char *start = file.data + page * page_bytes;

    randombytes_buf_deterministic(noise, page_bytes, (unsigned char *)seed);
    size_t byte = noise[0] % page_bytes, sector = byte / SECTOR_BYTES * SECTOR_BYTES;
    if (how == ZEROED || how == ZEROED_SECTOR)
        memset(how == ZEROED ? start : start + sector, 0,
               how == ZEROED ? page_bytes : SECTOR_BYTES);
    else if (how == RANDOM)
        memcpy(start, noise, page_bytes);
    else if (how == RANDOM_SECTOR)
        memcpy(start + sector, noise, SECTOR_BYTES);
    else if (how == CUT_BEFORE || how == CUT_WITHIN)
        file.size = page * page_bytes + (how == CUT_WITHIN ? byte : 0);
    else if (how == BIT_IN_HEADER || how == BIT_ANYWHERE)
        ((uint8_t *)start)[how == BIT_ANYWHERE ? byte : byte % (page < 2 ? 152 : 24)] ^=
            (uint8_t)(1 << noise[1] % 8);
    else if (how == OTHER_PAGE)
        copy_page(start, latest, noise[0] % (latest.size / page_bytes));
    else
        copy_page(start, how == PREVIOUS_VERSION ? previous : early, page);
    write_file(data_path, file);
    free(file.data);
    free(noise);
}

/* OVD_DAMAGE_ROUNDS repeats the sweep with other random choices. */
static void sweep(void (*check)(size_t page, enum damage how, unsigned round, const char *label))
{
    const char *given = getenv("OVD_DAMAGE_ROUNDS");
    char label[64];

    /* One child serves for as long as it survives. */
    store_child_retain();
    for (unsigned round = 0; round < (given ? strtoul(given, NULL, 10) : 1); round++) {
        for (size_t page = 0; page < latest.size / page_bytes; page++) {
            for (enum damage how = 0; how < DAMAGES; how++) {
                snprintf(label, sizeof label, "page %zu, damage %d, round %u", page, how, round);
                restore();
                check(page, how, round, label);
            }
        }
    }
    store_child_release();
}

static unsigned refused, opened;

static void add_and_check_disk(struct store *store, const char *label)
{
    add(store, RECORDS);
    await_disk(store);
    if (store_problem(store))
        fail_msg("%s: %s", label, store_problem(store));
    /* Before the close, which a daemon that is killed does not get to. */
    assert_disk_holds(RECORDS + 1, label);
    store_close(store);
}

static void check_start(size_t page, enum damage how, unsigned round, const char *label)
{
    struct store *store;
    struct error err;

    damage(page, how, round);
    if (open_store(&store, &err)) {
        if (!strstr(err.message, "move it away") && (witness.data || how < RANDOM))
            fail_msg("%s: no advice in: %s", label, err.message);
        refused++;
        return;
    }
    opened++;
    store_watch(store);
    if (holds_exactly(store, RECORDS))
        add_and_check_disk(store, label);
    else if (witness.data || how < RANDOM)
        fail_msg("%s: it opened with other records than were written", label);
    else
        store_close(store);
}

static void sweep_starts(void)
{
    refused = opened = 0;
    sweep(check_start);
    print_message("%u were refused and %u opened\n", refused, opened);
    assert_true(refused && opened);
}

static void test_a_damaged_store_is_whole_or_refused(void **state)
{
    (void)state;
    fill(commit_in_format_2);
    sweep_starts();
}

static void test_a_damaged_store_of_format_1_crashes_nothing(void **state)
{
    (void)state;
    fill(commit_in_format_1);
    sweep_starts();
}

static void check_running(size_t page, enum damage how, unsigned round, const char *label)
{
    struct store *store;
    struct error err;

    assert_int_equal(open_store(&store, &err), 0);
    store_watch(store);
    damage(page, how, round);
    assert_true(holds_exactly(store, RECORDS));
    if ((page + how) % 2) {
        add_and_check_disk(store, label);
    } else {
        store_close(store);
        assert_disk_holds(RECORDS, label);
    }
}

static void test_damage_to_an_open_store_is_repaired(void **state)
{
    (void)state;
    fill(commit_in_format_2);
    sweep(check_running);
}

static void assert_refused(const char *why)
{
    struct store *store;
    struct error err;

    assert_int_equal(open_store(&store, &err), DATABASE_DAMAGED);
    assert_contains(err.message, why);
}

static void test_the_witness_tells_of_a_lost_commit_or_file(void **state)
{
    (void)state;
    fill(commit_in_format_2);
    write_file(data_path, previous);
    assert_refused("remove data.witness");
    assert_false(unlink(witness_path));
    assert_disk_holds(RECORDS - 1, "the earlier commit, once accepted");

    restore();
    assert_false(truncate(data_path, 0));
    assert_refused("is empty");
    assert_false(unlink(data_path));
    assert_refused("is missing");
    assert_false(mkfifo(data_path, 0600));
    assert_refused("not a regular file");
}

static void test_a_damaged_witness_is_written_anew(void **state)
{
    struct store *store;
    struct error err;

    (void)state;
    fill(commit_in_format_2);
    witness.data[9] ^= 1;
    restore();
    assert_int_equal(open_store(&store, &err), 0);
    store_watch(store);
    store_close(store);
    assert_disk_holds(RECORDS, "with a new witness");
    write_file(data_path, previous);
    assert_refused("not the one last written");
}

static void test_a_flipped_bit_is_not_a_later_format(void **state)
{
    static const char ENTRY[] = DATABASE_FORMAT_KEY DATABASE_FORMAT;

    (void)state;
    fill(commit_in_format_2);
    for (char *at = latest.data, *end = at + latest.size;
         (at = memmem(at, (size_t)(end - at), ENTRY, strlen(ENTRY)));)
        at[strlen(ENTRY) - 1] ^= 1;
    restore();
    assert_refused("format's number");
}

/* A disk's own faults leave a file's times as they were. */
static void test_damage_that_leaves_no_trace_is_found(void **state)
{
    struct record *record = example_record(RECORDS);
    struct table records = {0};
    struct disk_copy disk;
    struct error err;

    (void)state;
    fill(commit_in_format_2);
    for (size_t changes = 0; changes < 2; changes++) {
        restore();
        disk_copy_init(&disk, state_folder, &store_denials);
        disk.has_tried_rewrite = true;
        assert_int_equal(disk_copy_load(&disk, &records, &err), 0);

        struct file file = read_file(data_path);
        char *long_note = memmem(file.data, file.size, example(3)->detail, LONG_NOTE_BYTES);
        assert_non_null(long_note);
        *long_note ^= 1;
        write_file(data_path, file);
        disk.known.stamp = database_stamp(AT_FDCWD, folder);
        assert_int_equal(
            disk_copy_update(&disk, (struct record_list){&record, changes}, !changes, &err),
            DISK_COPY_NEEDS_REWRITE);
        free(file.data);
        table_clear(&records);
        disk_copy_clear(&disk);
    }
    free(record);
}

/* Migrates if there is a need, then adds a record. Returns the process's status. */
static int write_until_step(unsigned steps)
{
    pid_t pid = fork();
    int status;

    if (pid == 0) {
        struct record *record = example_record(RECORDS);
        char text[ERROR_MESSAGE_BYTES];
        struct table records = {0};
        struct disk_copy disk;
        struct error err;

        snprintf(text, sizeof text, "%u", steps);
        setenv(CRASH_VARIABLE, text, 1);
        disk_copy_init(&disk, state_folder, &store_denials);
        _exit(disk_copy_load(&disk, &records, &err) ||
              disk_copy_rewrite(&disk, records.list, text, &err) ||
              disk_copy_update(&disk, (struct record_list){&record, 1}, false, &err));
    }
    assert_int_equal(waitpid(pid, &status, 0), pid);
    return status;
}

static void crash_at_each_step(void)
{
    unsigned steps = 0;

    for (int status = -1; status; steps++) {
        struct store *store;
        struct error err;

        restore();
        status = write_until_step(steps);
        assert_true(status == 0 || WIFSIGNALED(status));
        if (open_store(&store, &err))
            fail_msg("after %u steps: %s", steps, err.message);
        assert_true(holds_exactly(store, RECORDS + 1) || (status && holds_exactly(store, RECORDS)));
        add_and_check_disk(store, "after a crash");
    }
    assert_in_range(steps, 8, 20);
}

static void test_a_migration_may_crash_at_any_step(void **state)
{
    (void)state;
    fill(commit_in_format_1);
    crash_at_each_step();
}

static void test_a_rewrite_may_crash_at_any_step(void **state)
{
    (void)state;
    fill(commit_in_format_2);
    crash_at_each_step();
}

static void test_changes_during_a_rewrite_are_kept(void **state)
{
    struct store *store;
    struct error err;

    (void)state;
    fill(commit_in_format_2);
    assert_int_equal(open_store(&store, &err), 0);
    for (unsigned i = 0; i < RECORDS; i++)
        add(store, i);
    await_disk(store);
    file_remove_tree(folder);
    for (unsigned i = 0; i < RECORDS; i++) {
        add(store, i);
        uv_run(uv_default_loop(), UV_RUN_ONCE);
    }
    store_remove(store, example(LIFTED)->id, true);
    add_and_check_disk(store, "after the rewrite");
}

#define store_test(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        store_test(test_a_migration_may_crash_at_any_step),
        store_test(test_a_rewrite_may_crash_at_any_step),
        store_test(test_a_damaged_store_is_whole_or_refused),
        store_test(test_a_damaged_store_of_format_1_crashes_nothing),
        store_test(test_damage_to_an_open_store_is_repaired),
        store_test(test_the_witness_tells_of_a_lost_commit_or_file),
        store_test(test_a_damaged_witness_is_written_anew),
        store_test(test_a_flipped_bit_is_not_a_later_format),
        store_test(test_damage_that_leaves_no_trace_is_found),
        store_test(test_changes_during_a_rewrite_are_kept),
    };

    if (sodium_init() < 0)
        return 1;
    return argc == 3 ? roles_main(argv[2]) : cmocka_run_group_tests(tests, NULL, NULL);
}
