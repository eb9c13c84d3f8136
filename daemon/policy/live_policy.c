#include "daemon/policy/live_policy.h"

#include <assert.h>
#include <malloc.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "daemon/common/event.h"
#include "daemon/policy/watch.h"
#include "daemon/registry/versions.h"

/* Long enough for an editor's delete and create to count as one save. */
#define SETTLE_MS 100
/* A half-written policy can be valid, so wait longer while the writer has the file open. */
#define WRITING_MS 750

struct waiter {
    void (*done)(void *context);
    void *context;
    uint64_t read_number; /* the first read that starts after the request */
    STAILQ_ENTRY(waiter) link;
};

/* What one read of the file found. */
struct read_result {
    int rc;
    struct error err;
    char *text; /* NULL for the shipped policy */
    size_t size;
    struct registry registry;
    struct policy *policy; /* NULL after a failure, or if nothing has changed */
};

struct live_policy {
    struct live_policy_state state;
    struct policy *policy;
    struct registry registry;
    char error[ERROR_MESSAGE_BYTES];
    int watch_failure; /* the last one logged */
    void (*changed)(void *context);
    void *context;

    /* While `busy`, these belong to the worker thread. */
    char *shipped_folder, **given_folders;
    size_t given_count;
    struct versions versions;
    char *path;
    bool required;
    char *text; /* of the policy in force; NULL for the shipped one */
    size_t size;
    struct watch watch;
    struct read_result result;

    uv_timer_t timer;
    uv_poll_t poll;
    uv_work_t work;
    bool busy, closing;
    int references; /* the open handles, and the read in progress */
    uint64_t reads_started;
    STAILQ_HEAD(, waiter) waiters;
};

static void start_read(struct live_policy *live);

static void read_file(struct live_policy *live, bool thorough)
{
    struct read_result *result = &live->result;

    watch_arm(&live->watch, live->path, thorough);
    result->rc =
        file_read(live->path, POLICY_LIMIT_BYTES, &result->text, &result->size, &result->err);
}

static bool falls_back_to_shipped(const struct live_policy *live)
{
    if (live->result.rc != ERR_NOT_FOUND || live->text || live->required)
        return false;
    /* At start-up, a dangling link is an error: a policy was meant to be there. */
    return live->policy || lstat(live->path, &(struct stat){0});
}

static bool same_text(const struct live_policy *live)
{
    const struct read_result *result = &live->result;

    if (!live->text || !result->text)
        return live->text == result->text;
    return live->size == result->size && memcmp(live->text, result->text, live->size) == 0;
}

static int scan_and_parse(struct live_policy *live)
{
    struct registry_folders folders = {live->shipped_folder, live->given_folders,
                                       live->given_count};
    struct read_result *result = &live->result;
    bool first = !live->policy;

    result->registry.previous = &live->registry;
    /*
     * Only the first scan fails on a missing folder. Later, that must not block an edit that turns
     * the folder's overrides off.
     */
    int rc = registry_scan(&result->registry, &folders, first, &result->err);
    versions_take(&live->versions, &result->registry);
    if (rc)
        return rc;
    /* Skip parsing if nothing changed, unless it warned: a missing user may have been created. */
    if (!first && same_text(live) && !versions_differ(&live->registry, &result->registry) &&
        !*policy_warnings(live->policy))
        return 0;
    if (result->text)
        return policy_parse(live->path, result->text, result->size, &result->registry,
                            &result->policy, &result->err);
    return policy_parse("the shipped policy", policy_shipped_text, strlen(policy_shipped_text),
                        &result->registry, &result->policy, &result->err);
}

static void read_and_parse(uv_work_t *work)
{
    struct live_policy *live = work->data;
    struct read_result *result = &live->result;

    read_file(live, false);
    /* If the file was removed, its folders may be removed next, so watch those more closely. */
    if (result->rc == ERR_NOT_FOUND && live->text)
        read_file(live, true);
    if (result->rc && !falls_back_to_shipped(live))
        return;
    result->rc = scan_and_parse(live);
    /* The YAML tree of a large policy would otherwise stay resident. */
    malloc_trim(0);
}

static void clear_result(struct read_result *result)
{
    free(result->text);
    policy_free(result->policy);
    registry_clear(&result->registry);
    *result = (struct read_result){0};
}

static void adopt_result(struct live_policy *live)
{
    policy_free(live->policy);
    free(live->text);
    registry_clear(&live->registry);
    live->policy = live->result.policy;
    live->registry = live->result.registry;
    live->text = live->result.text;
    live->size = live->result.size;
    live->result = (struct read_result){0};
    live->state = (struct live_policy_state){
        .policy = live->policy,
        .registry = &live->registry,
        .text = live->text ? live->text : policy_shipped_text,
        .path = live->text ? live->path : NULL,
        .error = live->registry.stale,
        .loaded = time(NULL),
        .serial = live->state.serial + 1,
    };
    for (char *const *warning = policy_warnings(live->policy); *warning; warning++)
        log_warn("%s", *warning);
}

static void apply_result(struct live_policy *live)
{
    struct read_result *result = &live->result;

    if (result->policy) {
        bool is_new = !same_text(live);

        versions_log_changes(&live->registry, &result->registry);
        adopt_result(live);
        if (is_new)
            log_event("info", EVENT_RELOAD, live->path,
                      "policy reloaded from %s (rules: %zu), with the hash %.12s", live->path,
                      policy_rule_count(live->policy), policy_hash(live->policy));
        if (live->changed)
            live->changed(live->context);
    } else if (!result->rc) {
        if (live->state.error == live->error)
            log_event("info", EVENT_RELOAD, live->path,
                      "policy error cleared: %s is as it was before", live->path);
        live->state.error = live->registry.stale;
    } else {
        text_sanitize(result->err.message, false);
        if (live->state.error != live->error || strcmp(live->error, result->err.message) != 0)
            log_event("error", EVENT_RELOAD_FAILED, live->path,
                      "policy not reloaded, so the old one stays: %s", result->err.message);
        text_copy(live->error, sizeof live->error, result->err.message);
        live->state.error = live->error;
    }
}

static void destroy(struct live_policy *live)
{
    clear_result(&live->result);
    watch_close(&live->watch);
    policy_free(live->policy);
    registry_clear(&live->registry);
    versions_clear(&live->versions);
    for (size_t i = 0; i < live->given_count; i++)
        free(live->given_folders[i]);
    free(live->given_folders);
    free(live->shipped_folder);
    free(live->text);
    free(live->path);
    free(live);
}

static void release(struct live_policy *live)
{
    if (--live->references == 0)
        destroy(live);
}

static void on_timer(uv_timer_t *timer)
{
    start_read(timer->data);
}

static void on_events(uv_poll_t *poll, int status, int events)
{
    struct live_policy *live = poll->data;
    enum watch_change change = watch_read(&live->watch);
    bool due_soon =
        uv_is_active((uv_handle_t *)&live->timer) && uv_timer_get_due_in(&live->timer) <= SETTLE_MS;

    (void)status, (void)events;
    if (change == WATCH_WRITING)
        uv_timer_start(&live->timer, on_timer, WRITING_MS, 0);
    else if (change == WATCH_CHANGED && !due_soon)
        uv_timer_start(&live->timer, on_timer, SETTLE_MS, 0);
}

static void warn_unwatched(const char *path, int code)
{
    log_warn("changes to %s may go unnoticed (inotify: %s): apply them with `ovctl policy reload`",
             path, strerror(code));
}

static void resume_watching(struct live_policy *live)
{
    if (live->watch.failure && live->watch.failure != live->watch_failure)
        warn_unwatched(live->path, live->watch.failure);
    live->watch_failure = live->watch.failure;
    if (live->watch.fd >= 0)
        uv_poll_start(&live->poll, UV_READABLE, on_events);
}

/* A callback may ask for another reload, or close. */
static void answer_waiters(struct live_policy *live, uint64_t read_number)
{
    struct waiter *first;

    while ((first = STAILQ_FIRST(&live->waiters)) && first->read_number <= read_number) {
        struct waiter waiter = *first;

        STAILQ_REMOVE_HEAD(&live->waiters, link);
        free(first);
        if (waiter.done)
            waiter.done(waiter.context);
    }
}

static void after_read(uv_work_t *work, int status)
{
    struct live_policy *live = work->data;

    (void)status;
    live->busy = false;
    if (!live->closing) {
        apply_result(live);
        clear_result(&live->result);
        resume_watching(live);
        answer_waiters(live, live->reads_started);
    }
    if (!STAILQ_EMPTY(&live->waiters))
        start_read(live);
    release(live);
}

/* Stops polling while the worker thread uses the watch. Events queue in the kernel meanwhile. */
static void start_read(struct live_policy *live)
{
    if (live->busy || live->closing)
        return;
    uv_timer_stop(&live->timer);
    if (live->watch.fd >= 0)
        uv_poll_stop(&live->poll);
    live->busy = true;
    live->references++;
    live->reads_started++;

    int rc = uv_queue_work(live->timer.loop, &live->work, read_and_parse, after_read);
    assert(rc == 0);
}

/* Links stay unresolved, since they may be pointed elsewhere later. */
static char *absolute_path(const char *path)
{
    char *folder = *path == '/' ? NULL : get_current_dir_name();
    char *absolute = folder ? alloc_format("%s/%s", folder, path) : alloc_string(path);

    free(folder);
    return absolute;
}

static int load_first(struct live_policy *live, struct error *err)
{
    struct read_result *result = &live->result;

    read_and_parse(&live->work);
    if (result->rc) {
        *err = result->err;
        text_sanitize(err->message, false);
        return result->rc;
    }
    adopt_result(live);
    return 0;
}

int live_policy_open(uv_loop_t *loop, const char *path, bool required,
                     const struct registry_folders *folders, struct live_policy **live,
                     struct error *err)
{
    struct live_policy *opened = alloc_zeroed(1, sizeof *opened);

    opened->shipped_folder = alloc_string(folders->shipped);
    opened->given_folders = alloc_zeroed(folders->given_count + 1, sizeof(char *));
    opened->given_count = folders->given_count;
    for (size_t i = 0; i < folders->given_count; i++)
        opened->given_folders[i] = alloc_string(folders->given[i]);
    opened->required = required;
    opened->path = absolute_path(path);
    opened->timer.data = opened->poll.data = opened->work.data = opened;
    STAILQ_INIT(&opened->waiters);
    if (watch_open(&opened->watch))
        warn_unwatched(path, errno);

    int rc = load_first(opened, err);
    if (!rc && opened->watch.fd >= 0 && uv_poll_init(loop, &opened->poll, opened->watch.fd))
        rc = error_set(err, ERR_SYSTEM, "cannot wait for changes to the policy: %m");
    if (rc) {
        destroy(opened);
        return rc;
    }
    uv_timer_init(loop, &opened->timer);
    opened->references = opened->watch.fd >= 0 ? 2 : 1;
    resume_watching(opened);
    *live = opened;
    return 0;
}

static void on_closed(uv_handle_t *handle)
{
    release(handle->data);
}

void live_policy_close(struct live_policy *live)
{
    if (!live || live->closing)
        return;
    live->closing = true;
    answer_waiters(live, UINT64_MAX);
    uv_close((uv_handle_t *)&live->timer, on_closed);
    if (live->watch.fd >= 0)
        uv_close((uv_handle_t *)&live->poll, on_closed);
}

const struct live_policy_state *live_policy_state(const struct live_policy *live)
{
    return &live->state;
}

void live_policy_observe(struct live_policy *live, void (*changed)(void *context), void *context)
{
    live->changed = changed;
    live->context = context;
}

void live_policy_reload(struct live_policy *live, void (*done)(void *context), void *context)
{
    struct waiter *waiter = alloc_zeroed(1, sizeof *waiter);

    *waiter = (struct waiter){done, context, live->reads_started + 1};
    STAILQ_INSERT_TAIL(&live->waiters, waiter, link);
    start_read(live);
}
