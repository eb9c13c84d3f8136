/* How long a cold shape takes to be proven, what its callers see meanwhile, and what audits cost.
 */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "tests/bench/measure.h"
#include "tests/bench/subject.h"

#define STARTS 5
#define PAUSE_US 1000
#define MAX_CALLS 60000
#define STEADY_CALLS 21

static void start_cold(struct subject *subject)
{
    static double times[MAX_CALLS];
    struct ovd_result result;
    size_t calls = 0;

    subject_start(subject, "");

    uint64_t started_ns = clock_now_ns();
    do {
        times[calls++] = subject_call(subject, 0, &result) / 1000;
        usleep(PAUSE_US);
    } while (strcmp(result.reason, "pending") == 0 && calls < MAX_CALLS);
    if (*result.reason)
        measure_fail(result.detail);
    printf("%12.0f %8zu %8.2f", (double)(clock_now_ns() - started_ns) / 1e6, calls - 1, times[0]);
    printf(" %8.2f %8.2f %8.2f\n", measure_quantile(times, calls, 0.5),
           measure_quantile(times, calls, 0.99), measure_quantile(times, calls, 1));
    subject_stop(subject);
}

/* On the state that a cold start has left, so the first call must already be the override's. */
static double steady_ms(struct subject *subject, const char *defaults)
{
    double times[STEADY_CALLS];
    struct ovd_result result;

    subject_start(subject, defaults);
    for (int i = 0; i < STEADY_CALLS; i++) {
        times[i] = subject_call(subject, 0, &result) / 1000;
        if (*result.reason)
            measure_fail(result.detail);
    }
    subject_stop(subject);
    return measure_quantile(times, STEADY_CALLS, 0.5);
}

int main(void)
{
    struct subject subject = {.sizes = {8192, 4096}};

    puts("rms_norm of 8192 x 4096 on new daemons with no state, called 1 ms apart. Times in ms.");
    printf("%12s %8s %8s %8s %8s %8s\n", "until served", "calls", "first", "median", "p99",
           "longest");
    for (int start = 0; start < STARTS; start++) {
        if (start)
            subject_forget(&subject);
        start_cold(&subject);
    }
    printf("After a restart a call takes %.2f ms", steady_ms(&subject, ""));
    printf(", and an audited one %.2f ms.\n", steady_ms(&subject, "audit: 100%"));
    subject_forget(&subject);
    return 0;
}
