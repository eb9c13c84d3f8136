/* What an isolated call costs beside a bare one, and what the supervisor costs when idle. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "tests/bench/bare.h"
#include "tests/bench/measure.h"
#include "tests/bench/subject.h"

#define ROUNDS 10
#define CALLS_PER_ROUND 300
#define CALLS (ROUNDS * CALLS_PER_ROUND)
#define IDLE_SECONDS 3

struct contenders {
    struct subject subject;
    int bare;
};

static double time_call(const struct contenders *contenders, int isolated, unsigned pause_us)
{
    struct ovd_result result;

    if (pause_us)
        usleep(pause_us);
    if (isolated) {
        double us = subject_call(&contenders->subject, OVD_RUN_WAIT, &result);
        if (*result.reason)
            measure_fail(result.detail);
        return us;
    }

    uint64_t started_ns = clock_now_ns();
    bare_call(contenders->bare);
    return (double)(clock_now_ns() - started_ns) / 1000;
}

/* They take turns in rounds. Each round's first call pays for a GPU's switch of context. */
static void compare(const struct contenders *contenders, const char *label, unsigned pause_us)
{
    static double times[2][CALLS];

    for (int round = 0; round < 2 * ROUNDS; round++) {
        time_call(contenders, round % 2, 0);
        for (int call = 0; call < CALLS_PER_ROUND; call++)
            times[round % 2][round / 2 * CALLS_PER_ROUND + call] =
                time_call(contenders, round % 2, pause_us);
    }

    double bare = measure_quantile(times[0], CALLS, 0.5),
           isolated = measure_quantile(times[1], CALLS, 0.5);
    printf("%-14s %8.1f %8.1f %8.1f %8.1f %7.2f\n", label, bare,
           measure_quantile(times[0], CALLS, 0.99), isolated,
           measure_quantile(times[1], CALLS, 0.99), isolated / bare);
}

static long resident_kib(pid_t pid)
{
    char *path = alloc_format("/proc/%d/status", pid), line[256];
    FILE *file = fopen(path, "re");
    long kib = 0;

    while (file && fgets(line, sizeof line, file) && sscanf(line, "VmRSS: %ld", &kib) != 1)
        ;
    if (file)
        fclose(file);
    free(path);
    return kib;
}

static double cpu_us(pid_t pid)
{
    struct timespec used;
    clockid_t clock;

    if (clock_getcpuclockid(pid, &clock) || clock_gettime(clock, &used))
        measure_fail("cannot read the supervisor's CPU time");
    return (double)used.tv_sec * 1e6 + (double)used.tv_nsec / 1e3;
}

static void watch_idle(pid_t pid)
{
    sleep(1);

    double before_us = cpu_us(pid);
    sleep(IDLE_SECONDS);
    printf("The idle supervisor: %.1f MB resident, and %.0f us of CPU in %d s.\n",
           (double)resident_kib(pid) * 1024 / 1e6, cpu_us(pid) - before_us, IDLE_SECONDS);
}

int main(void)
{
    struct contenders contenders = {.subject.sizes = {1, 4096}};
    struct subject *subject = &contenders.subject;

    subject_start(subject, "");
    int on_gpu = strcmp(ovd_backend(subject->client), "cuda") == 0;
    contenders.bare = bare_start(on_gpu ? ovd_device_name(subject->client, 0) : NULL);

    printf(
        "An isolated rms_norm of 1 x 4096 on device buffers, beside a bare echo%s. Times in us.\n",
        on_gpu ? " and empty launch" : "");
    printf("%-14s %8s %8s %8s %8s %7s\n", "calls", "bare", "p99", "isolated", "p99", "ratio");
    compare(&contenders, "back to back", 0);
    compare(&contenders, "1 ms apart", 1000);
    watch_idle(subject->pid);
    subject_stop(subject);
    subject_forget(subject);
    return 0;
}
