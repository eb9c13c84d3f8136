#include "daemon/roles/checked_run/repeats.h"

#include <sys/param.h>

#include "base/clock.h"
#include "daemon/roles/backend/neighbour.h"
#include "daemon/roles/backend/producer.h"
#include "daemon/roles/checked_run/results.h"
#include "daemon/roles/checked_run/stray_writes.h"

/* Once there have been this many repeats of a kind, they end when they have taken the budget. */
#define LEAST_REPEATS 2
#define BUDGET_MS 10

/*
 * How long the neighbour may run. A kernel that needs whole multiprocessors waits for it to end, so
 * it may take only half of the extra time that the watchdog allows for that wait.
 */
#define NEIGHBOUR_MIN_US 10e3
#define NEIGHBOUR_BRIEF_MIN_US 300 /* where there are only a few repeats, as in most cases */
#define NEIGHBOUR_MAX_US (DISTURBED_ALLOWANCE_MS * 500.0)

/*
 * About 0.1 ms, which is many times what it takes to launch the next kernel. Each repeat waits that
 * much longer, in case this process is held up between the two launches.
 */
#define PRODUCER_DELAY_CYCLES 200000
#define PRODUCER_MAX_REPEATS 4

_Static_assert(PRODUCER_MAX_BUFFERS == BUFFER_EXPECTED,
               "the producer writes all that a kernel sees");

enum condition { ALONE, BESIDE_NEIGHBOUR, WARPS_DELAYED, BEHIND_PRODUCER };

/*
 * The workspace starts with each of these bytes in turn, which exposes a kernel that reads it
 * before writing it.
 */
static const int WORKSPACE_FILLS[] = {0xff, 0, 0x7f};

int repeats_run_alone(const struct guarded_memory *guarded, unsigned turn, double *us)
{
    guarded_reset(guarded, WORKSPACE_FILLS[turn % 3]);
    return guarded_launch(guarded, *guarded->execution, us);
}

/* The execution for a run that something holds up, which gets a longer timeout. */
static struct execution disturbed(const struct guarded_memory *guarded)
{
    struct execution execution = *guarded->execution;

    execution.phase = PHASE_DISTURBED;
    return execution;
}

static int run_with_delays(const struct guarded_memory *guarded, unsigned turn)
{
    struct execution execution = disturbed(guarded);
    double us;

    execution.delays_warps = true;
    guarded_reset(guarded, WORKSPACE_FILLS[turn % 3]);
    if (!guarded_launch(guarded, execution, &us))
        return 0;
    return error_set(guarded->err, guarded->err->code, "with some warps delayed, %s",
                     guarded->err->message);
}

static int run_beside_neighbour(const struct guarded_memory *guarded, unsigned turn,
                                double limit_us)
{
    double us;

    guarded_reset(guarded, WORKSPACE_FILLS[turn % 3]);
    guarded->device->start_neighbour(guarded->arena.neighbour_memory,
                                     MIN(limit_us, NEIGHBOUR_MAX_US));

    int rc = guarded_launch(guarded, disturbed(guarded), &us);
    if (!guarded->device->stop_neighbour() && !rc)
        rc = guarded_report(guarded, FINDING_STRAY_WRITE, "it wrote to the memory of a neighbour");
    return rc;
}

static int run_behind_producer(const struct guarded_memory *guarded, unsigned turn, unsigned repeat)
{
    struct execution execution = disturbed(guarded);
    struct producer producer = {.delay_cycles = (long long)repeat * PRODUCER_DELAY_CYCLES,
                                .first_only = turn % 2};
    double us;

    for (int i = 0; i < PRODUCER_MAX_BUFFERS; i++) {
        struct region buffer = guarded->arena.buffers.each[i];
        bool is_written = i == BUFFER_WORKSPACE || guarded_is_output(guarded, i);

        producer.before_first.words[i] = producer.before_later.words[i] = (uint64_t *)buffer.at;
        producer.before_first.counts[i] = buffer.bytes / 8;
        producer.before_later.counts[i] = is_written ? buffer.bytes / 8 : 0;
    }
    guarded_reset(guarded, WORKSPACE_FILLS[turn % 3]);
    execution.producer = &producer;
    if (!guarded_launch(guarded, execution, &us))
        return 0;
    return error_set(guarded->err, guarded->err->code, "behind a slow producer, %s",
                     guarded->err->message);
}

int repeats_check_last_run(struct guarded_memory *guarded, double *reference_us)
{
    return stray_writes_check(guarded) ? guarded->err->code : results_check(guarded, reference_us);
}

/*
 * Checks that the last run's outputs have the digests `first`. If they differ and the override is
 * declared nondeterministic, it is enough that they are accurate.
 */
static int compare_with_first(struct guarded_memory *guarded, const struct digests *first,
                              enum condition condition)
{
    static const char *const WHEN[] = {"on another run", "beside a neighbour",
                                       "with some warps delayed", "behind a slow producer"};
    struct digests now;
    int output = 0;
    double us;

    guarded_digest(guarded, true, &now);
    while (output < OVD_MAX_OPERANDS && !memcmp(now.of[output], first->of[output], sizeof *now.of))
        output++;
    if (output == OVD_MAX_OPERANDS)
        return 0;

    int rc = repeats_check_last_run(guarded, &us);
    if (rc && guarded->request->report->finding != FINDING_WRONG_RESULT)
        return rc;
    if (rc && condition == BEHIND_PRODUCER)
        return guarded_report(guarded, FINDING_WRONG_RESULT,
                              "it has early_start, but does not wait for a slow producer: %s",
                              guarded->err->message);
    /* The copy with delays is compiled separately, so it may round in other places. */
    if (guarded->request->options.may_vary || (condition == WARPS_DELAYED && !rc))
        return rc;
    return guarded_report(guarded, FINDING_NONDETERMINISTIC,
                          "the same inputs gave other bits in %s %s%s%s",
                          guarded->execution->problem->operands[output].name, WHEN[condition],
                          rc ? ": " : "", rc ? guarded->err->message : "");
}

static int repeat(struct guarded_memory *guarded, const struct digests *first, unsigned count,
                  double alone_us, enum condition condition)
{
    uint64_t until_ns = clock_after_ms(BUDGET_MS);
    double neighbour_us =
        2 * alone_us + (count > LEAST_REPEATS ? NEIGHBOUR_MIN_US : NEIGHBOUR_BRIEF_MIN_US);
    double us;

    for (unsigned number = 1; number <= count; number++) {
        unsigned turn = guarded->round + number;
        int rc = condition == ALONE              ? repeats_run_alone(guarded, turn, &us)
                 : condition == BESIDE_NEIGHBOUR ? run_beside_neighbour(guarded, turn, neighbour_us)
                 : condition == WARPS_DELAYED    ? run_with_delays(guarded, turn)
                                                 : run_behind_producer(guarded, turn, number);

        if (rc || compare_with_first(guarded, first, condition))
            return guarded->err->code;
        if (number >= LEAST_REPEATS && clock_now_ns() > until_ns)
            break;
    }
    return 0;
}

static bool starts_early(const struct ovd_plan *plan)
{
    for (uint32_t i = 0; i < plan->launch_count; i++) {
        if (plan->launches[i].early_start)
            return true;
    }
    return false;
}

int repeats_check(struct guarded_memory *guarded, unsigned count, double alone_us)
{
    bool (*can_delay)(const struct execution *) = guarded->request->backend->can_delay_warps;
    struct region neighbour = guarded->arena.neighbour_memory;
    struct digests first;

    guarded_digest(guarded, true, &first);
    guarded->device->set(neighbour.at, NEIGHBOUR_BYTE, neighbour.bytes);
    if ((count > 1 && repeat(guarded, &first, count, alone_us, ALONE)) ||
        repeat(guarded, &first, count, alone_us, BESIDE_NEIGHBOUR) ||
        (can_delay && can_delay(guarded->execution) &&
         repeat(guarded, &first, count, alone_us, WARPS_DELAYED)) ||
        (starts_early(guarded->execution->plan) &&
         repeat(guarded, &first, MIN(count, PRODUCER_MAX_REPEATS), alone_us, BEHIND_PRODUCER)))
        return guarded->err->code;
    return count > 1 ? stray_writes_check(guarded) : 0;
}
