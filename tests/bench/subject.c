#include "tests/bench/subject.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "tests/bench/measure.h"

#define TIMEOUT_MS 60000

static void start_daemon(struct subject *subject, const char *policy)
{
    char *program = file_beside_program("../bin/ovd");
    char *socket = alloc_format("%s/socket", subject->folder);
    uint64_t started_ns = clock_now_ns(), deadline_ns = clock_after_ms(TIMEOUT_MS);

    subject->pid = fork();
    if (subject->pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO);
        execl(program, "ovd", "--socket", socket, "--state", subject->folder, "--policy", policy,
              NULL);
        _exit(1);
    }
    while (ovd_connect(socket, TIMEOUT_MS, &subject->client)) {
        if (clock_now_ns() > deadline_ns || waitpid(subject->pid, NULL, WNOHANG))
            measure_fail("the daemon did not start");
        usleep(1000);
    }
    subject->start_ms = (double)(clock_now_ns() - started_ns) / NS_PER_MS;
    free(socket);
    free(program);
}

static void make_tensors(struct subject *subject)
{
    const int64_t *sizes = subject->sizes;
    struct ovd_tensor *tensors = subject->tensors;

    tensors[0] = (struct ovd_tensor){"x", .dtype = OVD_BF16, 2, sizes};
    tensors[1] = (struct ovd_tensor){"weight", .dtype = OVD_BF16, 1, sizes + 1};
    tensors[2] = (struct ovd_tensor){"y", .dtype = OVD_BF16, 2, sizes};
    tensors[3] = (struct ovd_tensor){"rstd", .dtype = OVD_F32, 1, sizes};
    for (size_t i = 0; i < ARRAY_COUNT(subject->tensors); i++) {
        if (ovd_buffer_create_device(subject->client, NULL, (uint64_t)(2 * sizes[0] * sizes[1]),
                                     TIMEOUT_MS, &tensors[i].buffer))
            measure_fail(ovd_last_error());
    }
}

void subject_start(struct subject *subject, const char *defaults)
{
    struct error err;

    if (!*subject->folder) {
        text_copy(subject->folder, sizeof subject->folder, P_tmpdir "/ovd-bench-XXXXXX");
        if (!mkdtemp(subject->folder))
            measure_fail("cannot make a folder");
    }

    char *policy = alloc_format("%s/policy.yaml", subject->folder);
    char *text = alloc_format("version: 1\ndefaults: {%s}\nrules:\n%s", defaults,
                              subject->rules ? subject->rules : "");
    if (file_replace(policy, text, strlen(text), &err))
        measure_fail(err.message);
    start_daemon(subject, policy);
    make_tensors(subject);
    free(text);
    free(policy);
}

void subject_stop(struct subject *subject)
{
    ovd_close(subject->client);
    kill(subject->pid, SIGTERM);
    waitpid(subject->pid, NULL, 0);
}

void subject_forget(struct subject *subject)
{
    file_remove_tree(subject->folder);
    *subject->folder = '\0';
}

double subject_call(const struct subject *subject, uint32_t flags, struct ovd_result *result)
{
    struct ovd_request request = {sizeof request, "rms_norm", subject->tensors,
                                  ARRAY_COUNT(subject->tensors), .flags = flags};
    uint64_t started_ns = clock_now_ns();

    *result = (struct ovd_result){sizeof *result};
    if (ovd_run(subject->client, &request, TIMEOUT_MS, result))
        measure_fail(ovd_last_error());
    return (double)(clock_now_ns() - started_ns) / 1000;
}
