#include "tests/client/victim.h"

#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proto/frame.h"

pid_t victim_start(const struct fixture *fixture, const char *how)
{
    char *arguments[] = {"victim", (char *)fixture->socket, (char *)how, NULL};
    pid_t victim;
    int status;

    assert_int_equal(posix_spawn(&victim, "/proc/self/exe", NULL, NULL, arguments, environ), 0);
    assert_int_equal(waitpid(victim, &status, WUNTRACED), victim);
    assert_true(WIFSTOPPED(status));
    return victim;
}

void victim_lease(const char *socket, struct norm *norm)
{
    ovd_client *client;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    signal(SIGINT, SIG_DFL); /* a shell has its background jobs ignore it */
    if (!ovd_connect(socket, PATIENT_MS, &client)) {
        norm_init(norm, client);
        if (norm_final_route(norm) == OVD_LEASED && !raise(SIGSTOP))
            return;
    }
    fprintf(stderr, "the victim got no lease: %s\n", ovd_last_error());
    exit(1);
}

void victim_kill(pid_t victim, int signal)
{
    int status;

    assert_int_equal(kill(victim, signal), 0);
    assert_int_equal(waitpid(victim, &status, 0), victim);
    assert_true(WIFSIGNALED(status));
    assert_int_equal(WTERMSIG(status), signal);
}

size_t victim_count_hangs(const struct fixture *fixture, const char *words)
{
    Ovd__ListFaults list = OVD__LIST_FAULTS__INIT;
    Ovd__Reply *reply = fixture_ask(fixture, FIXTURE_REQUEST(LIST_FAULTS, list_faults, &list));
    size_t count = 0;

    for (size_t i = 0; i < reply->faults->n_faults; i++)
        count += reply->faults->faults[i]->hang && strstr(reply->faults->faults[i]->detail, words);
    frame_free(reply);
    return count;
}
