#include "client/lib/lease/stream_progress.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/clock.h"

/* More than the driver queues before it makes the caller wait, which is about a thousand. */
#define MAX_MARKS 2048
#define MARKS_PER_RECLAIM 64
#define MAX_RECORDS_OF_MARK 8

/*
 * A launch this long after the last mark always gets one. Launches that come faster share marks,
 * once they have used up the stream's allowance, so that a tight loop pays little.
 */
#define MARK_SPACING_NS 10000

/*
 * A launch after such a pause also gets a mark ahead of it, from a second allowance. Between the
 * two is only the leased kernel, so a stop there is that kernel's doing.
 */
#define START_MARK_PAUSE_NS 20000

/* An allowance holds this many marks, and regains one in this time. */
#define ALLOWANCE_MARKS 256
#define ALLOWANCE_REFILL_NS NS_PER_MS

/* Marks that have not been polled for this long may have been passed. */
#define POLL_STALE_MS 500

/* In an item of `deferred`: the record has been launched since the poller last read the item. */
#define LAUNCHED_AGAIN 0x80000000U

/* The ledger's records that were launched between two marks. */
struct span {
    uint16_t records[MAX_RECORDS_OF_MARK];
    uint8_t count;
    bool is_one_launch; /* nothing else can be between the marks */
    uint64_t limit_ms;  /* of the launch that recorded the later mark */
};

struct watched_stream {
    struct call_device device;
    uint64_t context;
    _Atomic uintptr_t key;

    /* Marks are numbered from 0. The pending ones are from `passed` up to `recorded`. */
    _Atomic uint64_t passed, recorded;
    _Atomic uint64_t polls;
    atomic_bool failed; /* its context has faulted, or is gone */

    /* Records that await a mark from the poller, each plus 1, and the limit of the last. */
    _Atomic uint32_t deferred[MAX_RECORDS_OF_MARK];
    _Atomic uint64_t deferred_limit_ms;

    /* The watcher's. */
    uint64_t passed_seen, polls_seen, stopped_ms, unpolled_ms;
    bool was_pending;

    pthread_mutex_t lock; /* over the rest, among launching threads */
    uint64_t last_launch_ns, last_mark_ns;
    uint64_t marks_full_ns, start_marks_full_ns; /* when each allowance will be full again */
    struct span unmarked;
    struct mark {
        void *event;
        struct span span; /* what is ahead of it */
    } marks[MAX_MARKS];
};

static enum event_state query(const struct watched_stream *watched, uint64_t mark)
{
    return watched->device.ops->query_event(&watched->device, watched->context,
                                            watched->marks[mark % MAX_MARKS].event);
}

static void note_passed(struct watched_stream *watched, uint64_t count)
{
    uint64_t known = watched->passed;

    while (known < count && !atomic_compare_exchange_weak(&watched->passed, &known, count))
        continue;
}

/* Fills a free slot. Gives what the slot then has, which may be another thread's stream, or NULL.
 */
static struct watched_stream *add(struct watched_stream *_Atomic *slot, const struct lease *lease,
                                  uintptr_t key)
{
    struct watched_stream *fresh = calloc(1, sizeof *fresh), *found = NULL;

    if (!fresh)
        return NULL;
    fresh->device = lease->device;
    fresh->context = lease->key.context;
    fresh->key = key;
    fresh->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (atomic_compare_exchange_strong(slot, &found, fresh))
        return fresh;
    free(fresh);
    return found;
}

/* For a full table. It spares the default stream, whose key is 0. The result is locked, or NULL. */
static struct watched_stream *take_over_idle(struct stream_progress *progress, size_t first,
                                             uint64_t context, uintptr_t key)
{
    for (size_t i = 0; i < STREAM_PROGRESS_STREAMS; i++) {
        struct watched_stream *watched = progress->streams[(first + i) % STREAM_PROGRESS_STREAMS];

        if (watched->context != context || !watched->key || pthread_mutex_trylock(&watched->lock))
            continue;
        if (watched->passed == watched->recorded) {
            watched->key = key;
            watched->unmarked = (struct span){0};
            return watched;
        }
        pthread_mutex_unlock(&watched->lock);
    }
    return NULL;
}

static size_t first_slot(uintptr_t key, uint64_t context)
{
    return (key + context) * UINT64_C(0x9e3779b97f4a7c15) >> 48;
}

/* The result is locked, or NULL. */
static struct watched_stream *find(struct stream_progress *progress, const struct lease *lease,
                                   void *stream)
{
    uintptr_t key = (uintptr_t)stream == CALL_DEVICE_STREAM_PER_THREAD ? (uintptr_t)pthread_self()
                                                                       : (uintptr_t)stream;
    size_t first = first_slot(key, lease->key.context);

    for (size_t i = 0; i < STREAM_PROGRESS_STREAMS; i++) {
        struct watched_stream *_Atomic *slot =
            &progress->streams[(first + i) % STREAM_PROGRESS_STREAMS];
        struct watched_stream *watched = *slot;

        if (!watched && !(watched = add(slot, lease, key)))
            return NULL;
        if (watched->key != key || watched->context != lease->key.context)
            continue;
        pthread_mutex_lock(&watched->lock);
        if (watched->key == key)
            return watched;
        pthread_mutex_unlock(&watched->lock);
    }
    return take_over_idle(progress, first, lease->key.context, key);
}

static bool take_allowance(uint64_t *full_ns, uint64_t now_ns)
{
    if (*full_ns >= now_ns + ALLOWANCE_MARKS * ALLOWANCE_REFILL_NS)
        return false;
    *full_ns = MAX(*full_ns, now_ns) + ALLOWANCE_REFILL_NS;
    return true;
}

static void add_to_span(struct span *span, size_t record)
{
    for (int i = 0; i < span->count; i++) {
        if (span->records[i] == record)
            return;
    }
    if (span->count < MAX_RECORDS_OF_MARK)
        span->records[span->count++] = (uint16_t)record;
}

/* A fast job records more marks between two polls than there is room for. */
static bool make_room(struct watched_stream *watched)
{
    uint64_t passed = watched->passed;

    if (watched->recorded - passed < MAX_MARKS)
        return true;
    if (watched->failed || query(watched, passed + MARKS_PER_RECLAIM - 1) != EVENT_PASSED)
        return false;
    note_passed(watched, passed + MARKS_PER_RECLAIM);
    return true;
}

/* A launch with no lease stands for those that were deferred. */
static bool record_mark(const struct stream_launch *launch, bool is_one_launch)
{
    struct watched_stream *watched = launch->watched;
    uint64_t number = watched->recorded;
    struct mark *mark = &watched->marks[number % MAX_MARKS];

    const struct call_device *device = &watched->device;

    if (!make_room(watched) ||
        !(launch->lease
              ? device->ops->record_event(&mark->event, launch->stream)
              : device->ops->record_default_event(device, watched->context, &mark->event)))
        return false;
    mark->span = watched->unmarked;
    mark->span.is_one_launch = is_one_launch;
    mark->span.limit_ms = launch->limit_ms;
    watched->unmarked = (struct span){0};
    watched->last_mark_ns = launch->now_ns;
    atomic_store_explicit(&watched->recorded, number + 1, memory_order_release);
    return true;
}

void stream_progress_enter(struct stream_progress *progress, struct stream_launch *launch)
{
    struct watched_stream *watched = find(progress, launch->lease, launch->stream);

    launch->watched = watched;
    if (!watched)
        return;

    bool wants_start_mark =
        launch->timed || (launch->now_ns >= watched->last_launch_ns + START_MARK_PAUSE_NS &&
                          take_allowance(&watched->start_marks_full_ns, launch->now_ns));
    /*
     * A start mark excuses only a timed lease for a stop ahead of it. Other leases get one by
     * chance, and what is reported should not depend on that.
     */
    if (!launch->timed)
        add_to_span(&watched->unmarked, launch->record);
    launch->has_start_mark = wants_start_mark && record_mark(launch, false);
    watched->last_launch_ns = launch->now_ns;
}

void stream_progress_leave(const struct stream_launch *launch)
{
    struct watched_stream *watched = launch->watched;

    if (!watched)
        return;
    add_to_span(&watched->unmarked, launch->record);
    if (launch->has_start_mark || watched->unmarked.count == MAX_RECORDS_OF_MARK ||
        launch->now_ns >= watched->last_mark_ns + MARK_SPACING_NS ||
        take_allowance(&watched->marks_full_ns, launch->now_ns))
        record_mark(launch, launch->has_start_mark);
    pthread_mutex_unlock(&watched->lock);
}

/* Takes no lock. False if there is no room, or the default stream is not in the table yet. */
static bool defer(struct stream_progress *progress, const struct stream_launch *launch)
{
    uint64_t context = launch->lease->key.context;
    uint32_t item = (uint32_t)launch->record + 1;
    struct watched_stream *watched = NULL;

    for (size_t i = 0; !watched || watched->key || watched->context != context; i++) {
        watched = progress->streams[(first_slot(0, context) + i) % STREAM_PROGRESS_STREAMS];
        if (!watched || i == STREAM_PROGRESS_STREAMS)
            return false;
    }
    atomic_store_explicit(&watched->deferred_limit_ms, launch->limit_ms, memory_order_relaxed);
    for (int i = 0; i < MAX_RECORDS_OF_MARK; i++) {
        uint32_t found = watched->deferred[i];

        if (found == (item | LAUNCHED_AGAIN) ||
            ((!found || found == item) &&
             atomic_compare_exchange_strong(&watched->deferred[i], &found, item | LAUNCHED_AGAIN)))
            return true;
    }
    return false;
}

/* Needs the stream's lock. An item stays until its mark is recorded, since the driver may block. */
static void mark_deferred(struct watched_stream *watched)
{
    uint32_t items[MAX_RECORDS_OF_MARK];
    bool has_any = false;

    for (int i = 0; i < MAX_RECORDS_OF_MARK; i++) {
        items[i] = atomic_fetch_and(&watched->deferred[i], ~LAUNCHED_AGAIN) & ~LAUNCHED_AGAIN;
        if (items[i])
            add_to_span(&watched->unmarked, items[i] - 1);
        has_any |= items[i] != 0;
    }
    if (has_any)
        record_mark(&(struct stream_launch){.watched = watched,
                                            .limit_ms = watched->deferred_limit_ms,
                                            .now_ns = clock_now_ns()},
                    false);
    for (int i = 0; i < MAX_RECORDS_OF_MARK; i++)
        atomic_compare_exchange_strong(&watched->deferred[i], &items[i], 0);
}

void stream_progress_follow(struct stream_progress *progress, struct stream_launch *launch)
{
    if (!launch->stream && defer(progress, launch))
        return;
    launch->now_ns = clock_now_ns();
    launch->watched = find(progress, launch->lease, launch->stream);
    if (launch->stream || !launch->watched) {
        stream_progress_leave(launch);
        return;
    }
    /* The first mark empties `deferred`. The poller makes the next. */
    mark_deferred(launch->watched);
    pthread_mutex_unlock(&launch->watched->lock);
    defer(progress, launch);
}

/* A stream passes its marks in order, so this bisects. It tries the newest first. */
static void poll_stream(struct watched_stream *watched)
{
    uint64_t low = watched->passed, high = watched->recorded;

    for (uint64_t mark = high - 1; low < high && !watched->failed; mark = low + (high - low) / 2) {
        enum event_state state = query(watched, mark);

        if (state == EVENT_PASSED)
            low = mark + 1;
        else if (state == EVENT_PENDING)
            high = mark;
        else
            watched->failed = true;
    }
    note_passed(watched, low);
    watched->polls++;
}

static bool has_deferred(const struct watched_stream *watched)
{
    for (int i = 0; i < MAX_RECORDS_OF_MARK; i++) {
        if (watched->deferred[i])
            return true;
    }
    return false;
}

void stream_progress_poll(struct stream_progress *progress)
{
    for (size_t i = 0; i < STREAM_PROGRESS_STREAMS; i++) {
        struct watched_stream *watched = progress->streams[i];

        if (!watched)
            continue;
        poll_stream(watched);
        if (has_deferred(watched) && !pthread_mutex_trylock(&watched->lock)) {
            mark_deferred(watched);
            pthread_mutex_unlock(&watched->lock);
        }
    }
}

/*
 * The stream has stopped in the span of its oldest pending mark. But while the driver is locked, as
 * by a thread that loads code and so waits for the hung kernel, it may be in any of them.
 */
static void find_suspects(const struct watched_stream *watched, uint64_t passed, uint64_t recorded,
                          struct stalls *stalls)
{
    bool is_stale = watched->unpolled_ms >= POLL_STALE_MS;

    for (uint64_t mark = passed; mark < (is_stale ? recorded : passed + 1); mark++) {
        struct span span = watched->marks[mark % MAX_MARKS].span;
        enum stall stall = span.is_one_launch && !is_stale ? STALL_HUNG : STALL_SUSPECTED;

        /* A mark that has been passed may have been reused while it was copied. */
        if (watched->passed != passed)
            return;
        for (int i = 0; i < span.count; i++)
            stalls_find(stalls, span.records[i], watched->stopped_ms, stall);
        /* Even a span with no records, as ahead of a timed launch, may hold a graph's replay. */
        if (stall == STALL_SUSPECTED && watched->stopped_ms >= span.limit_ms)
            stalls_suspect_graphs(stalls);
    }
}

static bool judge_stream(struct watched_stream *watched, uint64_t elapsed_ms, struct stalls *stalls)
{
    uint64_t polls = watched->polls, passed = watched->passed, recorded = watched->recorded;
    bool is_active = passed != watched->passed_seen || (passed < recorded && !watched->failed);

    watched->unpolled_ms = polls == watched->polls_seen ? watched->unpolled_ms + elapsed_ms : 0;
    /* A fault ends the stop's growth, and does not undo it. */
    if (!watched->was_pending || passed != watched->passed_seen)
        watched->stopped_ms = 0;
    else if (!watched->failed)
        watched->stopped_ms += elapsed_ms;
    watched->polls_seen = polls;
    watched->passed_seen = passed;
    watched->was_pending = passed < recorded;
    if (watched->stopped_ms >= STALL_LEAST_MS)
        find_suspects(watched, passed, recorded, stalls);
    /* While the driver is locked, the poller can record no mark. */
    for (int i = 0; watched->unpolled_ms >= STALL_LEAST_MS && i < MAX_RECORDS_OF_MARK; i++) {
        uint32_t item = watched->deferred[i] & ~LAUNCHED_AGAIN;

        if (item)
            stalls_find(stalls, item - 1, watched->unpolled_ms, STALL_SUSPECTED);
    }
    return is_active;
}

bool stream_progress_judge(struct stream_progress *progress, uint64_t elapsed_ms,
                           struct stalls *stalls)
{
    bool is_active = false;

    for (size_t i = 0; i < STREAM_PROGRESS_STREAMS; i++) {
        struct watched_stream *watched = progress->streams[i];

        if (watched)
            is_active |= judge_stream(watched, elapsed_ms, stalls);
    }
    return is_active;
}

bool stream_progress_is_busy(struct stream_progress *progress)
{
    for (size_t i = 0; i < STREAM_PROGRESS_STREAMS; i++) {
        struct watched_stream *watched = progress->streams[i];

        if (!watched || watched->failed)
            continue;
        if (pthread_mutex_trylock(&watched->lock))
            return true;
        bool is_pending = watched->passed < watched->recorded || has_deferred(watched);
        pthread_mutex_unlock(&watched->lock);
        if (is_pending)
            return true;
    }
    return false;
}

void stream_progress_clear(struct stream_progress *progress, bool destroy_events)
{
    for (size_t i = 0; i < STREAM_PROGRESS_STREAMS; i++) {
        struct watched_stream *watched = atomic_exchange(&progress->streams[i], NULL);

        for (size_t j = 0; watched && destroy_events && j < MAX_MARKS && watched->marks[j].event;
             j++)
            watched->device.ops->destroy_event(&watched->device, watched->context,
                                               watched->marks[j].event);
        free(watched);
    }
}
