#include "daemon/store/store.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "daemon/common/event.h"
#include "daemon/store/disk_copy.h"

#define WRITE_DELAY_MS 2000 /* for changes that are not urgent, retries and checks */
#define WRITE_TIMEOUT_MS 5000
#define MAX_UNWRITTEN_REMOVALS 4096

/* One job for the worker thread, which touches nothing of the store but this. */
struct batch {
    uv_work_t work;
    struct disk_copy *disk;
    struct table changes;
    bool thorough, rewrites;
    struct record_list all; /* for a rewrite: every record; none is freed until the batch ends */
    uint64_t urgent_since_ns;
    int result;
    struct error error;
    char notice[ERROR_MESSAGE_BYTES];
};

struct store {
    uv_loop_t *loop;
    uv_timer_t timer;
    const struct store_kind *kind;
    enum store_found found;
    struct table records;
    struct table changes;       /* not on disk yet, and in no batch */
    struct record_list retired; /* removed from `records`, but still in the batch's `all` */
    bool lost_changes;          /* some changes were dropped, so the next batch must rewrite */
    bool watched, closing;
    struct disk_copy disk;    /* belongs to the worker thread while there is a batch */
    uint64_t urgent_since_ns; /* when the oldest urgent change in `changes` was made, or 0 */
    struct batch *batch;
    struct error problem;
    char *timeout_message;
    void (*written)(void *context);
    void *context;
};

static void start_batch(struct store *store);

static void *unpack(const struct store *store, const struct record *record)
{
    return protobuf_c_message_unpack(store->kind->type, NULL, record->size, record->packed);
}

void *store_get(struct store *store, const char *id)
{
    const struct record *record = table_find(store->records.list, id);

    return record ? unpack(store, record) : NULL;
}

static size_t position_after(struct record_list list, const char *id)
{
    size_t at = table_seek(list, id);

    return at + (at < list.count && strcmp(list.records[at]->id, id) == 0);
}

bool store_next_id(struct store *store, char id[STORE_ID_BYTES])
{
    struct record_list list = store->records.list;
    size_t at = position_after(list, id);

    if (at < list.count)
        memcpy(id, list.records[at]->id, STORE_ID_BYTES);
    return at < list.count;
}

void *store_next(struct store *store, const char *prefix, const char *after)
{
    struct record_list list = store->records.list;
    size_t at = strcmp(prefix, after) > 0 ? table_seek(list, prefix) : position_after(list, after);

    for (; at < list.count && strncmp(list.records[at]->id, prefix, strlen(prefix)) == 0; at++) {
        void *message = unpack(store, list.records[at]);
        if (message)
            return message;
    }
    return NULL;
}

void store_visit(struct store *store, store_visitor *visit, void *context)
{
    for (size_t i = 0; i < store->records.list.count; i++) {
        const struct record *record = store->records.list.records[i];
        visit(context, record->id, record->packed, record->size);
    }
}

static bool has_unwritten(const struct store *store)
{
    return store->changes.list.count || store->lost_changes;
}

static void on_timer(uv_timer_t *timer)
{
    start_batch(timer->data);
}

static void schedule(struct store *store)
{
    if (store->urgent_since_ns)
        start_batch(store);
    else if ((store->watched || has_unwritten(store)) &&
             !uv_is_active((uv_handle_t *)&store->timer))
        uv_timer_start(&store->timer, on_timer, WRITE_DELAY_MS, 0);
}

static void write_batch(uv_work_t *work)
{
    struct batch *batch = (struct batch *)work;

    batch->result =
        batch->rewrites
            ? disk_copy_rewrite(batch->disk, batch->all, batch->notice, &batch->error)
            : disk_copy_update(batch->disk, batch->changes.list, batch->thorough, &batch->error);
}

/* Puts a failed batch's changes back in the queue. Newer changes to the same ids replace them. */
static void requeue_changes(struct store *store, struct table *changes)
{
    struct table later = store->changes;

    store->changes = *changes;
    *changes = (struct table){0};
    for (size_t i = 0; i < later.list.count; i++)
        free(table_put(&store->changes, later.list.records[i]));
    later.list.count = 0;
    table_clear(&later);

    /* While the disk is full, the removals of short-lived records must not pile up in memory. */
    if (store->changes.list.count > store->records.list.count + MAX_UNWRITTEN_REMOVALS) {
        table_clear(&store->changes);
        store->lost_changes = true;
    }
}

static void switch_to_rewrite(struct store *store)
{
    struct record_list list = store->records.list;
    struct batch *batch = store->batch;

    batch->rewrites = true;
    batch->all =
        (struct record_list){alloc_zeroed(list.count + 1, sizeof(struct record *)), list.count};
    for (size_t i = 0; i < list.count; i++)
        batch->all.records[i] = list.records[i];
}

static void begin_batch(struct store *store)
{
    store->batch = alloc_zeroed(1, sizeof *store->batch);
    *store->batch = (struct batch){.work.data = store,
                                   .disk = &store->disk,
                                   .changes = store->changes,
                                   .thorough = store->closing,
                                   .urgent_since_ns = store->urgent_since_ns};
    store->changes = (struct table){0};
    store->urgent_since_ns = 0;
    uv_timer_stop(&store->timer);
    if (store->lost_changes)
        switch_to_rewrite(store);
}

static void note_result(struct store *store, const struct batch *batch)
{
    bool had_problem = store->problem.code;

    store->problem.code = 0;
    if (batch->result) {
        error_format(&store->problem, batch->result, "%s are held in memory only: %s",
                     store->kind->name, batch->error.message);
        text_sanitize(store->problem.message, false);
    }
    if (batch->result && !had_problem)
        log_error("%s", store->problem.message);
    if (!batch->result && had_problem)
        log_info("%s are on disk again", store->kind->name);
}

static void end_batch(struct store *store)
{
    struct batch *batch = store->batch;
    bool wrote = batch->rewrites || batch->changes.list.count;

    store->batch = NULL;
    note_result(store, batch);
    if (batch->result)
        requeue_changes(store, &batch->changes);
    else
        store->lost_changes = false;
    while (store->retired.count)
        table_free(&store->records, store->retired.records[--store->retired.count]);
    /* Log only after the batch has ended: logging an event changes a store, perhaps this one. */
    if (*batch->notice)
        log_event("warning", EVENT_STATE, store->kind->name, "%s", batch->notice);
    table_clear(&batch->changes);
    free(batch->all.records);
    free(batch);
    schedule(store);
    if (wrote)
        store->written(store->context);
}

static void on_batch_written(uv_work_t *work, int status)
{
    struct store *store = work->data;

    (void)status;
    if (store->batch->result == DISK_COPY_NEEDS_REWRITE) {
        switch_to_rewrite(store);
        uv_queue_work(store->loop, work, write_batch, on_batch_written);
    } else {
        end_batch(store);
    }
}

static void start_batch(struct store *store)
{
    if (store->batch || !(store->watched || has_unwritten(store)))
        return;
    begin_batch(store);
    uv_queue_work(store->loop, &store->batch->work, write_batch, on_batch_written);
}

void store_watch(struct store *store)
{
    store->watched = true;
    if (store->batch)
        return;
    begin_batch(store);
    write_batch(&store->batch->work);
    if (store->batch->result == DISK_COPY_NEEDS_REWRITE) {
        switch_to_rewrite(store);
        write_batch(&store->batch->work);
    }
    end_batch(store);
}

/* Takes ownership of `change`, and of the record that it has `replaced`, which may be NULL. */
static void note_change(struct store *store, struct record *change, struct record *replaced,
                        bool urgent)
{
    struct record_list *retired = &store->retired;

    assert(store->loop);
    if (replaced && store->batch && table_find(store->batch->all, replaced->id) == replaced) {
        retired->records =
            alloc_resize(retired->records, retired->count + 1, sizeof(struct record *));
        retired->records[retired->count++] = replaced;
    } else {
        table_free(&store->records, replaced);
    }
    free(table_put(&store->changes, change));
    if (urgent && !store->urgent_since_ns)
        store->urgent_since_ns = clock_now_ns();
    schedule(store);
}

void store_put(struct store *store, const char *id, const ProtobufCMessage *message, bool urgent)
{
    struct record *record = record_new(id, NULL, protobuf_c_message_get_packed_size(message));

    protobuf_c_message_pack(message, record->packed);
    struct record *change = record_new(id, record->packed, record->size);
    note_change(store, change, table_put(&store->records, record), urgent);
}

void store_remove(struct store *store, const char *id, bool urgent)
{
    struct record *removed = table_take(&store->records, id);

    if (!removed)
        return;

    struct record *change = record_new(removed->id, NULL, 0);
    change->is_removal = true;
    note_change(store, change, removed, urgent);
}

static uint64_t oldest_urgent_ns(const struct store *store)
{
    uint64_t in_batch = store->batch ? store->batch->urgent_since_ns : 0;

    return in_batch ? in_batch : store->urgent_since_ns;
}

uint64_t store_busy_until_ns(const struct store *store)
{
    uint64_t since_ns = oldest_urgent_ns(store), until_ns = since_ns + WRITE_TIMEOUT_MS * NS_PER_MS;

    return since_ns && clock_now_ns() < until_ns ? until_ns : 0;
}

const char *store_problem(const struct store *store)
{
    if (oldest_urgent_ns(store) && !store_busy_until_ns(store))
        return store->timeout_message;
    return store->problem.code ? store->problem.message : NULL;
}

static void release(struct store *store)
{
    disk_copy_clear(&store->disk);
    table_clear(&store->changes);
    table_clear(&store->records);
    free(store->retired.records);
    free(store->timeout_message);
    free(store);
}

static enum store_found classify_load(const struct store *store, int rc)
{
    if (rc == DATABASE_ABSENT)
        return access(store->disk.folder, F_OK) ? STORE_FOUND_NO_FOLDER : STORE_FOUND_NO_DATABASE;
    return rc == DATABASE_DAMAGED || store->records.list.count ? STORE_FOUND_USED
                                                               : STORE_FOUND_NO_RECORDS;
}

enum store_found store_found(const struct store *store)
{
    return store->found;
}

int store_refuse(const struct store *store, const char *why, struct error *err)
{
    return disk_copy_refuse(&store->disk, why, err);
}

int store_open(uv_loop_t *loop, const char *state, const struct store_kind *kind,
               void (*written)(void *context), void *context, struct store **opened,
               struct error *err)
{
    struct store *store = alloc_zeroed(1, sizeof *store);

    *store =
        (struct store){.loop = loop,
                       .kind = kind,
                       .timeout_message = alloc_format(
                           "%s are held in memory only: the disk is not responding", kind->name),
                       .written = written,
                       .context = context};
    disk_copy_init(&store->disk, state, kind);

    int rc = disk_copy_load(&store->disk, &store->records, err);
    bool may_start_empty =
        rc == DATABASE_ABSENT || (kind->rebuildable && rc != DATABASE_LATER_FORMAT);
    if (rc && !(loop && may_start_empty)) {
        release(store);
        return rc;
    }
    if (loop)
        uv_timer_init(loop, &store->timer);
    store->timer.data = store;
    store->found = classify_load(store, rc);
    *opened = store;
    return 0;
}

static void on_timer_closed(uv_handle_t *timer)
{
    release(timer->data);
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
        release(store);
        return;
    }
    await_batch(store);
    store->closing = true;
    start_batch(store);
    await_batch(store);
    uv_close((uv_handle_t *)&store->timer, on_timer_closed);
    uv_run(loop, UV_RUN_NOWAIT);
}
