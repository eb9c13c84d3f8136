/* Measures what very many rules and denials add to a decision, and to the daemon's start. */
#include <stdio.h>
#include <stdlib.h>

#include "base/array.h"
#include "daemon/roles/roles.h"
#include "tests/bench/decider.h"
#include "tests/bench/large_state.h"
#include "tests/bench/measure.h"

#define ROUNDS 41
#define STARTS 7
#define TIMEOUT_MS 60000

struct contender {
    struct subject subject;
    struct decider decider;
};

static struct contender empty = {.subject.sizes = {1, 64}}, large = {.subject.sizes = {1, 64}};

static void check_served(const char *reason, const char *detail)
{
    if (*reason)
        measure_fail(detail);
}

static void request_known(struct contender *contender)
{
    struct ovd_result result;

    subject_call(&contender->subject, OVD_RUN_WAIT, &result);
    check_served(result.reason, result.detail);
}

/* A new eps makes a new problem in a proven class: it is matched, looked up and planned. */
static void request_new(struct contender *contender)
{
    static struct ovd_scalar eps = {"eps", 1};
    const struct subject *subject = &contender->subject;
    struct ovd_request request = {
        sizeof request, "rms_norm", subject->tensors,     ARRAY_COUNT(subject->tensors),
        &eps,           1,          .flags = OVD_RUN_WAIT};
    struct ovd_result result = {sizeof result};

    eps.value++;
    if (ovd_run(subject->client, &request, TIMEOUT_MS, &result))
        measure_fail(ovd_last_error());
    check_served(result.reason, result.detail);
}

static void decide_cached(struct contender *contender)
{
    decider_decide(&contender->decider, false);
    check_served(contender->decider.outcome.reason, contender->decider.outcome.detail);
}

static void decide_afresh(struct contender *contender)
{
    decider_decide(&contender->decider, true);
    check_served(contender->decider.outcome.reason, contender->decider.outcome.detail);
}

static void print_row(const char *label, double *times[2], size_t count)
{
    double without = measure_quantile(times[0], count, 0.5);
    double with = measure_quantile(times[1], count, 0.5);

    printf("%-36s %10.3f %10.3f %7.2f\n", label, without, with, with / without);
}

/* Times `step` on the two daemons in turn. Each round's first step warms the caches, untimed. */
static void compare(const char *label, void (*step)(struct contender *), int steps)
{
    double times[2][ROUNDS];

    for (int round = 0; round < 2 * ROUNDS; round++) {
        struct contender *contender = round % 2 ? &large : &empty;

        step(contender);
        uint64_t started_ns = clock_now_ns();
        for (int i = 0; i < steps; i++)
            step(contender);
        times[round % 2][round / 2] = (double)(clock_now_ns() - started_ns) / 1000 / steps;
    }
    print_row(label, (double *[]){times[0], times[1]}, ROUNDS);
}

static void compare_starts(void)
{
    double starts[2][STARTS], calls[2][STARTS];
    struct ovd_result result;

    for (int round = 0; round < 2 * STARTS; round++) {
        struct subject *subject = round % 2 ? &large.subject : &empty.subject;

        large_state_drop_cache(subject);
        subject_start(subject, "");
        starts[round % 2][round / 2] = subject->start_ms;
        calls[round % 2][round / 2] = subject_call(subject, OVD_RUN_WAIT, &result) / 1000;
        check_served(result.reason, result.detail);
        subject_stop(subject);
    }
    print_row("exec until it answers, cold, in ms", (double *[]){starts[0], starts[1]}, STARTS);
    print_row("its first call, cold, in ms", (double *[]){calls[0], calls[1]}, STARTS);
}

static void forget_both(void)
{
    subject_forget(&empty.subject);
    subject_forget(&large.subject);
}

/* Leaves both daemons stopped, with the call's code and proof in their state folders. */
static void prepare(void)
{
    struct ovd_result result;

    large.subject.rules = large_state_rules();
    subject_start(&empty.subject, "");
    subject_start(&large.subject, "");
    /* The state folder is too large to leave behind after a failure. */
    atexit(forget_both);
    request_known(&empty);
    subject_call(&large.subject, OVD_RUN_WAIT, &result);
    check_served(result.reason, result.detail);
    large_state_add_bans(&large.subject, result.served_by);
    subject_stop(&empty.subject);
    subject_stop(&large.subject);
    large_state_add_denials(&large.subject, result.served_by);
}

int main(int argc, char **argv)
{
    if (sodium_init() < 0)
        return 1;
    if (argc == 3 && strcmp(argv[1], "--role") == 0)
        return roles_main(argv[2]);

    prepare();
    printf("An rms_norm of 1 x 64, with no rule or denial, and with %d rules and %d denials\n"
           "(%.0f MB; %d are an operator's, of the override that serves). Medians, in us.\n",
           LARGE_STATE_RULES, LARGE_STATE_DENIALS,
           (double)large_state_drop_cache(&large.subject) / 1e6, LARGE_STATE_BANS);
    printf("%-36s %10s %10s %7s\n", "", "none", "all", "ratio");
    compare_starts();

    subject_start(&empty.subject, "");
    subject_start(&large.subject, "");
    compare("a request, decided before", request_known, 300);
    compare("a request, new and planned", request_new, 20);
    subject_stop(&empty.subject);
    subject_stop(&large.subject);

    decider_open(&empty.decider, &empty.subject);
    decider_open(&large.decider, &large.subject);
    compare("a decision alone, cached", decide_cached, 5000);
    compare("a decision alone, not cached", decide_afresh, 20);
    return 0;
}
