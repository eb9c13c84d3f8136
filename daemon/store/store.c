#include "daemon/store/store.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"

#define WRITE_DELAY_MS 2000 /* for changes that are not urgent, and between retries */
#define PATIENCE_MS 5000

const struct store_kind store_denials = {"denials", &ovd__denial__descriptor};
const struct store_kind store_proofs = {"proofs", &ovd__proof__descriptor};
const struct store_kind store_faults = {"faults", &ovd__fault__descriptor};
const struct store_kind store_events = {"events", &ovd__event__descriptor};
const struct store_kind store_shapes = {"shapes", &ovd__known_shape__descriptor};

struct change {
    struct record record;
    uint64_t serial;
};

/* The writing thread sees nothing but this. */
struct batch {
    uv_work_t work;
    const char *folder;
    struct database *database;
    struct record *records;
    size_t count;
    uint64_t serial;
    uint64_t urgent_since_ns;
    struct error result;
};

struct store {
    uv_loop_t *loop;
    uv_timer_t timer;
    const struct store_kind *kind;
    char *folder, *silent_disk;
    struct database *database; /* NULL while the disk has no room for one */
    struct change *changes;    /* not on disk yet, in order of id */
    size_t change_count;
    uint64_t serial;
    uint64_t urgent_since_ns; /* the oldest urgent change that is in no batch, or 0 */
    struct batch *batch;
    struct error problem;
    void (*written)(void *context);
    void *context;
};

static void start_batch(struct store *store);

/* The first change whose id is not before `id`. */
static size_t position_of(const struct store *store, const char *id)
{
    size_t low = 0, high = store->change_count;

    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(store->changes[middle].record.id, id) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_at(const struct store *store, size_t at, const char *id)
{
    return at < store->change_count && strcmp(store->changes[at].record.id, id) == 0;
}

void *store_get(struct store *store, const char *id)
{
    size_t at = position_of(store, id);

    if (!is_at(store, at, id))
        return store->database ? database_get(store->database, store->kind->type, id) : NULL;

    const struct record *record = &store->changes[at].record;
    return record->packed
               ? protobuf_c_message_unpack(store->kind->type, NULL, record->size, record->packed)
               : NULL;
}

static bool seek(struct store *store, const char *from, char id[DENIAL_ID_BYTES])
{
    size_t at = position_of(store, from);
    bool found = store->database && database_seek(store->database, from, id);

    if (at == store->change_count || (found && strcmp(id, store->changes[at].record.id) < 0))
        return found;
    memcpy(id, store->changes[at].record.id, DENIAL_ID_BYTES);
    return true;
}

bool store_next_id(struct store *store, char id[DENIAL_ID_BYTES])
{
    char from[DENIAL_ID_BYTES + 1];

    /* An id with a space after it sorts between that id and the next. */
    snprintf(from, sizeof from, "%s ", id);
    return seek(store, from, id);
}

void *store_next(struct store *store, const char *prefix, const char *after)
{
    char id[DENIAL_ID_BYTES];

    text_copy(id, sizeof id, after);
    bool found = strcmp(prefix, id) > 0 ? seek(store, prefix, id) : store_next_id(store, id);
    for (; found && strncmp(id, prefix, strlen(prefix)) == 0; found = store_next_id(store, id)) {
        void *message = store_get(store, id);
        if (message)
            return message;
    }
    return NULL;
}

void store_visit(struct store *store, store_visitor *visit, void *context)
{
    char id[DENIAL_ID_BYTES] = "";

    while (store_next_id(store, id)) {
        ProtobufCMessage *message = store_get(store, id);
        if (!message)
            continue;
        uint8_t *packed = alloc_zeroed(protobuf_c_message_get_packed_size(message), 1);
        visit(context, id, packed, protobuf_c_message_pack(message, packed));
        free(packed);
        protobuf_c_message_free_unpacked(message, NULL);
    }
}

static void on_timer(uv_timer_t *timer)
{
    start_batch(timer->data);
}

static void schedule(struct store *store)
{
    if (store->urgent_since_ns)
        start_batch(store);
    else if (store->change_count && !uv_is_active((uv_handle_t *)&store->timer))
        uv_timer_start(&store->timer, on_timer, WRITE_DELAY_MS, 0);
}

static void write_batch(uv_work_t *work)
{
    struct batch *batch = (struct batch *)work;

    if (batch->database || !database_open(batch->folder, true, &batch->database, &batch->result))
        database_write(batch->database, batch->records, batch->count, &batch->result);
}

static void forget_changes(struct store *store, uint64_t up_to_serial)
{
    size_t kept = 0;

    for (size_t i = 0; i < store->change_count; i++) {
        if (store->changes[i].serial > up_to_serial)
            store->changes[kept++] = store->changes[i];
        else
            free(store->changes[i].record.packed);
    }
    store->change_count = kept;
}

static bool is_on_disk(const struct store *store, const char *id)
{
    char found[DENIAL_ID_BYTES];

    return store->database && database_seek(store->database, id, found) && strcmp(found, id) == 0;
}

/* While the disk is full, what comes and goes again must leave nothing behind in memory. */
static void forget_needless_removals(struct store *store)
{
    for (size_t i = 0; i < store->change_count; i++) {
        const struct record *record = &store->changes[i].record;
        if (!record->packed && !is_on_disk(store, record->id))
            store->changes[i].serial = 0;
    }
    forget_changes(store, 0);
}

static void note_problem(struct store *store, const struct error *cause)
{
    bool is_new = !store->problem.code;

    error_format(&store->problem, cause->code, "%s are held in memory only: %s", store->kind->name,
                 cause->message);
    text_sanitize(store->problem.message, false);
    if (is_new)
        log_error("%s", store->problem.message);
}

static void on_batch_written(uv_work_t *work, int status)
{
    struct store *store = work->data;
    struct batch *batch = store->batch;

    (void)status;
    store->batch = NULL;
    store->database = batch->database;
    if (batch->result.code) {
        note_problem(store, &batch->result);
        forget_needless_removals(store);
        /* With nothing left to write, no later batch would clear it. */
        if (!store->change_count)
            store->problem.code = 0;
    } else {
        if (store->problem.code)
            log_info("%s are on disk again", store->kind->name);
        store->problem.code = 0;
        forget_changes(store, batch->serial);
    }
    for (size_t i = 0; i < batch->count; i++)
        free(batch->records[i].packed);
    free(batch->records);
    free(batch);
    schedule(store);
    store->written(store->context);
}

static void start_batch(struct store *store)
{
    if (store->batch || !store->change_count)
        return;

    struct batch *batch = alloc_zeroed(1, sizeof *batch);
    *batch = (struct batch){.work.data = store,
                            .folder = store->folder,
                            .database = store->database,
                            .records = alloc_zeroed(store->change_count, sizeof *batch->records),
                            .count = store->change_count,
                            .serial = store->serial,
                            .urgent_since_ns = store->urgent_since_ns};
    for (size_t i = 0; i < batch->count; i++) {
        struct record *copy = &batch->records[i];
        *copy = store->changes[i].record;
        if (copy->packed)
            copy->packed = memcpy(alloc_zeroed(copy->size, 1), copy->packed, copy->size);
    }
    store->batch = batch;
    store->urgent_since_ns = 0;
    uv_timer_stop(&store->timer);
    uv_queue_work(store->loop, &batch->work, write_batch, on_batch_written);
}

/* Takes `packed`. */
static void change(struct store *store, const char *id, uint8_t *packed, size_t size, bool urgent)
{
    size_t at = position_of(store, id);

    assert(store->loop);
    if (is_at(store, at, id)) {
        free(store->changes[at].record.packed);
    } else {
        store->changes =
            alloc_resize(store->changes, store->change_count + 1, sizeof *store->changes);
        memmove(&store->changes[at + 1], &store->changes[at],
                (store->change_count++ - at) * sizeof *store->changes);
    }
    store->changes[at] = (struct change){{.packed = packed, .size = size}, ++store->serial};
    text_copy(store->changes[at].record.id, DENIAL_ID_BYTES, id);
    if (urgent && !store->urgent_since_ns)
        store->urgent_since_ns = clock_now_ns();
    schedule(store);
}

void store_put(struct store *store, const char *id, const ProtobufCMessage *message, bool urgent)
{
    uint8_t *packed = alloc_zeroed(protobuf_c_message_get_packed_size(message), 1);

    change(store, id, packed, protobuf_c_message_pack(message, packed), urgent);
}

void store_remove(struct store *store, const char *id, bool urgent)
{
    change(store, id, NULL, 0, urgent);
}

static uint64_t oldest_urgent_ns(const struct store *store)
{
    uint64_t in_batch = store->batch ? store->batch->urgent_since_ns : 0;

    return in_batch ? in_batch : store->urgent_since_ns;
}

uint64_t store_busy_until_ns(const struct store *store)
{
    uint64_t since_ns = oldest_urgent_ns(store), until_ns = since_ns + PATIENCE_MS * NS_PER_MS;

    return since_ns && clock_now_ns() < until_ns ? until_ns : 0;
}

const char *store_problem(const struct store *store)
{
    if (oldest_urgent_ns(store) && !store_busy_until_ns(store))
        return store->silent_disk;
    return store->problem.code ? store->problem.message : NULL;
}

int store_open(uv_loop_t *loop, const char *state, const struct store_kind *kind,
               void (*written)(void *context), void *context, struct store **opened,
               struct error *err)
{
    char *folder = alloc_format("%s/%s", state, kind->name);
    struct database *database = NULL;
    int rc = database_open(folder, loop != NULL, &database, err);

    if (rc && rc != ERR_LIMIT) {
        free(folder);
        return rc;
    }

    struct store *store = alloc_zeroed(1, sizeof *store);
    *store =
        (struct store){.loop = loop,
                       .kind = kind,
                       .folder = folder,
                       .silent_disk = alloc_format(
                           "%s are held in memory only: the disk is not responding", kind->name),
                       .database = database,
                       .written = written,
                       .context = context};
    if (rc)
        note_problem(store, err);
    if (loop)
        uv_timer_init(loop, &store->timer);
    store->timer.data = store;
    *opened = store;
    return 0;
}

static void release(uv_handle_t *timer)
{
    struct store *store = timer->data;

    forget_changes(store, UINT64_MAX);
    database_close(store->database);
    free(store->changes);
    free(store->silent_disk);
    free(store->folder);
    free(store);
}

static void await_batch(struct store *store)
{
    while (store->batch)
        uv_run(store->loop, UV_RUN_ONCE);
}

void store_close(struct store *store)
{
    if (!store)
        return;

    uv_loop_t *loop = store->loop;
    if (!loop) {
        release((uv_handle_t *)&store->timer);
        return;
    }
    await_batch(store);
    start_batch(store);
    await_batch(store);
    uv_close((uv_handle_t *)&store->timer, release);
    uv_run(loop, UV_RUN_NOWAIT);
}
