#include "daemon/dispatch/guard_turns.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/alloc.h"
#include "base/log.h"
#include "daemon/dispatch/guard_backoffs.h"
#include "daemon/dispatch/trial_queue.h"

#define PAUSE_MS 500
#define FIRST_DURATION_MS 10000
#define EXTENSION_MARGIN_MS 60000

/* No client may keep a device for ever. A turn lasts at most the longer of these. */
#define WHOLE_TURN_MS 600000
#define WHOLE_TURN_TIMEOUTS 32

struct guard_turn *guard_turns_find(const struct dispatcher *dispatcher, uint64_t holder)
{
    struct guard_turn *turn;

    TAILQ_FOREACH (turn, &dispatcher->guard_turns.all, link) {
        if (turn->holder == holder)
            break;
    }
    return turn;
}

static bool is_of_class(const struct guard_turn *turn, const struct guard_call *call)
{
    return turn->call.user == call->user && strcmp(turn->call.class_id, call->class_id) == 0;
}

const struct guard_turn *guard_turns_of_class(const struct dispatcher *dispatcher,
                                              const struct guard_call *call)
{
    const struct guard_turn *turn, *found = NULL;

    TAILQ_FOREACH (turn, &dispatcher->guard_turns.all, link) {
        if (is_of_class(turn, call) && (!found || turn->state == TURN_RUNNING))
            found = turn;
    }
    return found;
}

static bool shares_class(const struct dispatcher *dispatcher, const struct guard_turn *turn)
{
    const struct guard_turn *other;

    TAILQ_FOREACH (other, &dispatcher->guard_turns.all, link) {
        if (other != turn && is_of_class(other, &turn->call))
            return true;
    }
    return false;
}

/* `change` is 1 or -1. Several connections that wait for one class count as one trial. */
static void count(struct dispatcher *dispatcher, const struct guard_turn *turn, int change)
{
    if (shares_class(dispatcher, turn))
        return;
    dispatcher->on_trial += (unsigned)change;
    dispatcher->guard_turns.class_count += (unsigned)change;
}

static void end_turn(struct dispatcher *dispatcher, struct guard_turn *turn)
{
    count(dispatcher, turn, -1);
    TAILQ_REMOVE(&dispatcher->guard_turns.all, turn, link);
    free(turn);
    dispatcher_wake(dispatcher);
}

void guard_turns_end(struct dispatcher *dispatcher, uint64_t holder)
{
    struct guard_turn *turn = guard_turns_find(dispatcher, holder);

    if (turn)
        end_turn(dispatcher, turn);
}

static void lapse(struct dispatcher *dispatcher, struct guard_turn *turn)
{
    char class[SHAPE_TEXT_BYTES];
    struct failure failure;

    if (turn->state == TURN_RUNNING) {
        failure_set(&failure, NULL, "its trial gave no verdict in time");
        log_warn("%s is pending for %s: %s", turn->call.override.name,
                 class_text_format(&turn->call.shape, class), failure.detail);
        guard_backoffs_record(dispatcher, &turn->call, &failure);
    }
    end_turn(dispatcher, turn);
}

/* Ends the turns whose time is up, and sets the timer for the next. */
static void on_timer(uv_timer_t *timer)
{
    struct dispatcher *dispatcher = timer->data;
    uint64_t next_ns = CLOCK_NEVER;

    for (struct guard_turn *turn = TAILQ_FIRST(&dispatcher->guard_turns.all), *next; turn;
         turn = next) {
        next = TAILQ_NEXT(turn, link);
        if (turn->until_ns <= clock_now_ns())
            lapse(dispatcher, turn);
        else
            next_ns = MIN(next_ns, turn->until_ns);
    }
    if (next_ns != CLOCK_NEVER)
        uv_timer_start(timer, on_timer, clock_ms_until(next_ns) + 1, 0);
}

static void set_lapse(struct dispatcher *dispatcher, struct guard_turn *turn, uint64_t until_ns)
{
    turn->until_ns = until_ns;
    uv_timer_start(&dispatcher->guard_turns.timer, on_timer, 0, 0);
}

void guard_turns_init(struct dispatcher *dispatcher)
{
    uv_timer_t *timer = &dispatcher->guard_turns.timer;

    TAILQ_INIT(&dispatcher->guard_turns.all);
    uv_timer_init(dispatcher->loop, timer);
    timer->data = dispatcher;
    uv_unref((uv_handle_t *)timer);
}

int guard_turns_join(struct dispatcher *dispatcher, uint64_t holder, const struct guard_call *call,
                     struct error *err)
{
    struct guard_turn *turn = guard_turns_find(dispatcher, holder);

    if (turn && turn->state == TURN_ASKING)
        return error_set(err, ERR_INVALID, "this connection is already waiting for a turn");
    if (turn && (turn->state == TURN_RUNNING || turn->call.device != call->device)) {
        end_turn(dispatcher, turn);
        turn = NULL;
    }
    if (turn) {
        count(dispatcher, turn, -1);
    } else {
        turn = alloc_zeroed(1, sizeof *turn);
        TAILQ_INSERT_TAIL(&dispatcher->guard_turns.all, turn, link);
    }
    turn->holder = holder;
    turn->call = *call;
    turn->state = TURN_ASKING;
    turn->until_ns = CLOCK_NEVER;
    count(dispatcher, turn, 1);
    return 0;
}

/* Only the first in the queue for a device can start, so one that is running is that first. */
static const struct guard_turn *first_for(const struct dispatcher *dispatcher,
                                          const struct device *device)
{
    const struct guard_turn *turn;

    TAILQ_FOREACH (turn, &dispatcher->guard_turns.all, link) {
        if (turn->call.device == device)
            break;
    }
    return turn;
}

bool guard_turns_start(struct dispatcher *dispatcher, struct guard_turn *turn,
                       const struct policy_settings *settings)
{
    const struct device *device = turn->call.device;

    if (first_for(dispatcher, device) != turn || trial_queue_claims(dispatcher, device))
        return false;
    turn->state = TURN_RUNNING;
    turn->started_ns = clock_now_ns();
    turn->timeout_ms = MAX(settings->compile_timeout_ms, settings->launch_timeout_ms);
    set_lapse(dispatcher, turn, clock_after_ms(FIRST_DURATION_MS));
    dispatcher->guard_went_last[device->index] = true;
    dispatcher->counters.trials++;
    dispatcher_wake(dispatcher);
    return true;
}

void guard_turns_pause(struct dispatcher *dispatcher, struct guard_turn *turn)
{
    turn->state = TURN_PAUSED;
    set_lapse(dispatcher, turn, clock_after_ms(PAUSE_MS));
}

int guard_turns_extend(struct dispatcher *dispatcher, uint64_t holder, uint64_t duration_ms,
                       struct error *err)
{
    struct guard_turn *turn = guard_turns_find(dispatcher, holder);

    if (!turn || turn->state != TURN_RUNNING)
        return error_set(err, ERR_NOT_FOUND, "this connection has no turn for a trial");

    uint64_t left_ms = MAX(WHOLE_TURN_MS, WHOLE_TURN_TIMEOUTS * turn->timeout_ms);
    left_ms -= MIN(left_ms, (clock_now_ns() - turn->started_ns) / NS_PER_MS);
    duration_ms = MIN(duration_ms, turn->timeout_ms + EXTENSION_MARGIN_MS);
    set_lapse(dispatcher, turn, clock_after_ms(MIN(duration_ms, left_ms)));
    return 0;
}

void guard_turns_reserve(const struct dispatcher *dispatcher, bool reserved[MACHINE_MAX_DEVICES])
{
    const struct guard_turn *turn;

    TAILQ_FOREACH (turn, &dispatcher->guard_turns.all, link) {
        int device = turn->call.device->index;

        reserved[device] |= turn->state == TURN_RUNNING || !dispatcher->guard_went_last[device];
    }
}
