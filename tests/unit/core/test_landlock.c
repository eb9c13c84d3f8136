/* The Landlock rules of a GPU's executor, which need no GPU. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "daemon/roles/sandbox/landlock.h"
#include "unit.h"

/* Whether a child can enter Landlock, and can then make no file. */
static bool confines(bool uses_gpu)
{
    pid_t child = fork();
    int status;

    if (child == 0) {
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        _exit(landlock_restrict(NULL, uses_gpu) < 0 || open(".", O_TMPFILE | O_WRONLY, 0600) >= 0 ||
              errno != EACCES);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    return status == 0;
}

static void test_the_mps_folder_may_be_anything(void **state)
{
    static const char *const PATHS[] = {"/dev/null", "/nonexistent", ""};

    (void)state;
    if (!confines(false))
        skip();
    for (size_t i = 0; i < sizeof PATHS / sizeof *PATHS; i++) {
        setenv("CUDA_MPS_PIPE_DIRECTORY", PATHS[i], 1);
        assert_true(confines(true));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_the_mps_folder_may_be_anything)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
