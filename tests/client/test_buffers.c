/* Each kind of buffer, and who owns what. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/client/job.h"

#define BUFFER_LIMIT 1024
#define BYTES sizeof(struct job_data)

static int make_memfd(int seals)
{
    int fd = memfd_create("test", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    assert_int_equal(ftruncate(fd, BYTES), 0);
    assert_int_equal(fcntl(fd, F_ADD_SEALS, seals), 0);
    return fd;
}

static void check_new_buffer(struct fixture *fixture, ovd_buffer *buffer)
{
    static const char zeros[BYTES];
    void *memory, *again;
    struct job job;

    assert_true(ovd_buffer_size(buffer) >= BYTES);
    assert_int_equal(fcntl(ovd_buffer_fd(buffer), F_GETFD), FD_CLOEXEC);
    assert_ok(ovd_buffer_map(buffer, &memory));
    assert_ok(ovd_buffer_map(buffer, &again));
    assert_ptr_equal(memory, again);
    assert_memory_equal(memory, zeros, BYTES);

    job_init(&job, fixture->client, buffer, memory);
    assert_runs_right(&job);
    assert_int_equal(fixture_buffer_count(fixture), 1);
    assert_ok(ovd_buffer_release(buffer, PATIENT_MS));
    assert_int_equal(fixture_buffer_count(fixture), 0);
}

static void test_host_buffer(void **state)
{
    struct fixture *fixture = *state;
    ovd_buffer *buffer;

    assert_ok(ovd_buffer_create_host(fixture->client, BYTES, PATIENT_MS, &buffer));
    check_new_buffer(fixture, buffer);
}

static void test_device_buffer(void **state)
{
    struct fixture *fixture = *state;
    ovd_buffer *buffer;

    fixture_need_host();
    assert_ok(ovd_buffer_create_device(fixture->client, NULL, BYTES, PATIENT_MS, &buffer));
    check_new_buffer(fixture, buffer);
    assert_ok(ovd_buffer_create_device(fixture->client, "host1", BYTES, PATIENT_MS, &buffer));
    check_new_buffer(fixture, buffer);
}

static void test_own_memfd_stays_the_callers(void **state)
{
    struct fixture *fixture = *state;
    int fd = make_memfd(F_SEAL_SHRINK);
    void *mine = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    ovd_buffer *buffer;
    struct job job;

    assert_ok(ovd_buffer_register_memfd(fixture->client, fd, PATIENT_MS, &buffer));
    check_new_buffer(fixture, buffer);

    assert_ok(ovd_buffer_register_memfd(fixture->client, fd, PATIENT_MS, &buffer));
    assert_int_equal(close(fd), 0);
    job_init(&job, fixture->client, buffer, mine);
    assert_runs_right(&job);
    munmap(mine, BYTES);
}

static void test_refuses_bad_memory(void **state)
{
    struct fixture *fixture = *state;
    ovd_client *client = fixture->client;
    int unsealed = make_memfd(0);
    ovd_buffer *buffer;

    assert_fails(ovd_buffer_register_memfd(client, unsealed, PATIENT_MS, &buffer), OVD_ERR_INVALID,
                 "F_SEAL_SHRINK");
    assert_null(buffer);
    close(unsealed);
    assert_fails(ovd_buffer_register_memfd(client, -1, PATIENT_MS, &buffer), OVD_ERR_INVALID,
                 "descriptor -1");
    assert_fails(ovd_buffer_create_host(client, 0, PATIENT_MS, &buffer), OVD_ERR_INVALID, "empty");
    assert_fails(ovd_buffer_create_host(client, UINT64_MAX, PATIENT_MS, &buffer), OVD_ERR_LIMIT,
                 "18446744073709551615");
    assert_fails(ovd_buffer_create_host(client, UINT64_C(1) << 50, PATIENT_MS, &buffer),
                 OVD_ERR_LIMIT, "over the limit");
    assert_fails(ovd_buffer_create_device(client, "gpu9", BYTES, PATIENT_MS, &buffer),
                 OVD_ERR_NOT_FOUND, "gpu9");
    assert_fails(ovd_buffer_create_host(NULL, BYTES, PATIENT_MS, &buffer), OVD_ERR_INVALID, "NULL");
    assert_fails(ovd_buffer_create_host(client, BYTES, PATIENT_MS, NULL), OVD_ERR_INVALID, "NULL");
    assert_fails(ovd_buffer_map(NULL, NULL), OVD_ERR_INVALID, "NULL");
    assert_ok(ovd_buffer_release(NULL, PATIENT_MS));
    assert_int_equal(fixture_buffer_count(fixture), 0);
}

static void test_vmm_needs_the_cuda_back_end(void **state)
{
    struct fixture *fixture = *state;
    ovd_buffer *buffer;

    fixture_need_host();
    int fd = make_memfd(F_SEAL_SHRINK);
    assert_fails(ovd_buffer_register_vmm(fixture->client, NULL, fd, BYTES, PATIENT_MS, &buffer),
                 OVD_ERR_UNSUPPORTED, "host back end");
    close(fd);
}

static void test_release_with_a_bad_timeout_still_frees(void **state)
{
    struct fixture *fixture = *state;
    struct job job;

    job_create(&job, fixture->client);
    assert_fails(ovd_buffer_release(job.buffer, -1), OVD_ERR_INVALID, "timeout_ms is -1");
    eventually(fixture_buffer_count(fixture) == 0);
}

static void test_releasing_makes_room_at_the_limit(void **state)
{
    struct fixture *fixture = *state;
    ovd_buffer *last = NULL, *buffer;
    struct rlimit files;

    /* The library keeps a descriptor for each buffer. */
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &files), 0);
    files.rlim_cur = files.rlim_max;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &files), 0);
    for (int i = 0; i < BUFFER_LIMIT; i++)
        assert_ok(ovd_buffer_create_host(fixture->client, 1, PATIENT_MS, &last));
    assert_fails(ovd_buffer_create_host(fixture->client, 1, PATIENT_MS, &buffer), OVD_ERR_LIMIT,
                 "1024 buffers");
    assert_ok(ovd_buffer_release(last, PATIENT_MS));
    assert_ok(ovd_buffer_create_host(fixture->client, 1, PATIENT_MS, &buffer));
}

/*
 * Linux drops a received descriptor when the table is full. libovd must report that, and recover.
 */
static void test_recovers_from_a_full_descriptor_table(void **state)
{
    struct fixture *fixture = *state;
    struct rlimit files;
    ovd_buffer *buffer;
    struct job job;

    job_create(&job, fixture->client);
    assert_runs_right(&job);
    int lowest_free = dup(ovd_buffer_fd(job.buffer));
    close(lowest_free);
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &files), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){lowest_free, files.rlim_max}), 0);
    int rc = ovd_buffer_create_device(fixture->client, NULL, BYTES, PATIENT_MS, &buffer);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &files), 0);

    assert_fails(rc, OVD_ERR_LIMIT, "too many open files");
    assert_runs_right(&job);
    assert_int_equal(fixture_buffer_count(fixture), 1);
}

static void test_close_releases_buffers(void **state)
{
    struct fixture *fixture = *state;
    struct job jobs[3];

    for (int i = 0; i < 3; i++)
        job_create(&jobs[i], fixture->client);
    assert_runs_right(&jobs[0]);
    ovd_close(fixture->client);
    fixture->client = NULL;
    eventually(fixture_buffer_count(fixture) == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(test_host_buffer),
        fixture_test(test_device_buffer),
        fixture_test(test_own_memfd_stays_the_callers),
        fixture_test(test_refuses_bad_memory),
        fixture_test(test_vmm_needs_the_cuda_back_end),
        fixture_test(test_release_with_a_bad_timeout_still_frees),
        fixture_test(test_releasing_makes_room_at_the_limit),
        fixture_test(test_recovers_from_a_full_descriptor_table),
        fixture_test(test_close_releases_buffers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
