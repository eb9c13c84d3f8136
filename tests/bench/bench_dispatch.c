/* What an isolated call costs beside a bare one, and what the supervisor costs when idle. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/file.h"
#include "ovd.h"
#include "tests/bench/bare.h"
#include "tests/bench/measure.h"

#define TIMEOUT_MS 60000
#define ROUNDS 10
#define CALLS_PER_ROUND 300
#define CALLS (ROUNDS * CALLS_PER_ROUND)
#define IDLE_SECONDS 3

struct contenders {
    ovd_client *client;
    struct ovd_request request;
    int bare;
};

static void must(int rc)
{
    if (rc)
        measure_fail(ovd_last_error());
}

static pid_t start_daemon(const char *folder, ovd_client **client)
{
    char *program = file_beside_program("../bin/ovd"), *socket = alloc_format("%s/socket", folder);
    uint64_t deadline_ns = clock_after_ms(TIMEOUT_MS);
    pid_t pid = fork();

    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        setenv("XDG_CONFIG_HOME", folder, 1);
        dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO);
        execl(program, "ovd", "--socket", socket, "--state", folder, NULL);
        _exit(1);
    }
    while (ovd_connect(socket, TIMEOUT_MS, client)) {
        if (clock_now_ns() > deadline_ns || waitpid(pid, NULL, WNOHANG))
            measure_fail("the daemon did not start");
        usleep(10000);
    }
    free(socket);
    free(program);
    return pid;
}

static double time_call(const struct contenders *contenders, int isolated, unsigned pause_us)
{
    struct ovd_result result = {sizeof result};

    if (pause_us)
        usleep(pause_us);

    uint64_t started_ns = clock_now_ns();
    if (isolated)
        must(ovd_run(contenders->client, &contenders->request, TIMEOUT_MS, &result));
    else
        bare_call(contenders->bare);
    uint64_t ended_ns = clock_now_ns();
    if (*result.reason)
        measure_fail(result.detail);
    return (double)(ended_ns - started_ns) / 1000;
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
    static const int64_t SIZES[] = {1, 4096};
    char folder[] = P_tmpdir "/ovd-bench-XXXXXX";
    struct ovd_tensor tensors[] = {
        {"x", .dtype = OVD_BF16, 2, SIZES},
        {"weight", .dtype = OVD_BF16, 1, SIZES + 1},
        {"y", .dtype = OVD_BF16, 2, SIZES},
        {"rstd", .dtype = OVD_F32, 1, SIZES},
    };
    struct contenders contenders = {
        .request = {sizeof contenders.request, "rms_norm", tensors, 4, .flags = OVD_RUN_WAIT}};

    if (!mkdtemp(folder))
        measure_fail("cannot make a folder");

    pid_t daemon = start_daemon(folder, &contenders.client);
    int on_gpu = strcmp(ovd_backend(contenders.client), "cuda") == 0;
    contenders.bare = bare_start(on_gpu ? ovd_device_name(contenders.client, 0) : NULL);
    for (size_t i = 0; i < contenders.request.tensor_count; i++)
        must(ovd_buffer_create_device(contenders.client, NULL, 2 * SIZES[1], TIMEOUT_MS,
                                      &tensors[i].buffer));

    printf(
        "An isolated rms_norm of 1 x 4096 on device buffers, beside a bare echo%s. Times in us.\n",
        on_gpu ? " and empty launch" : "");
    printf("%-14s %8s %8s %8s %8s %7s\n", "calls", "bare", "p99", "isolated", "p99", "ratio");
    compare(&contenders, "back to back", 0);
    compare(&contenders, "1 ms apart", 1000);
    watch_idle(daemon);

    ovd_close(contenders.client);
    kill(daemon, SIGTERM);
    waitpid(daemon, NULL, 0);
    file_remove_tree(folder);
    return 0;
}
