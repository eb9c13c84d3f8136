/* GPU memory and streams. Exits with 77, for skipped, where there is no GPU. */
#include <dlfcn.h>
#include <fcntl.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/launch/cuda_vmm.h"
#include "tests/client/job.h"

#define EXIT_SKIPPED 77

#define assert_cuda(call) assert_int_equal((call), CUDA_SUCCESS)

static CUdevice device;
static CUstream stream;

/* A job in GPU memory, with the copy of it that the CPU fills and checks. */
struct gpu_job {
    struct job job;
    struct job_data copy;
    CUdeviceptr address;
};

static void upload(struct gpu_job *gpu)
{
    assert_cuda(cuda.cuMemcpyHtoDAsync(gpu->address, &gpu->copy, sizeof gpu->copy, stream));
    assert_cuda(cuda.cuStreamSynchronize(stream));
}

static void download(struct gpu_job *gpu)
{
    assert_cuda(cuda.cuMemcpyDtoHAsync(&gpu->copy, gpu->address, sizeof gpu->copy, stream));
    assert_cuda(cuda.cuStreamSynchronize(stream));
}

static void create_on_device(struct fixture *fixture, struct gpu_job *gpu)
{
    static const struct job_data zeros;
    ovd_buffer *buffer;
    void *address;

    assert_ok(ovd_buffer_create_device(fixture->client, NULL, sizeof zeros, PATIENT_MS, &buffer));
    assert_true(ovd_buffer_size(buffer) >= sizeof zeros);
    assert_ok(ovd_buffer_map(buffer, &address));
    gpu->address = (CUdeviceptr)address;
    download(gpu);
    assert_memory_equal(&gpu->copy, &zeros, sizeof zeros);
    job_init(&gpu->job, fixture->client, buffer, &gpu->copy);
    upload(gpu);
}

/* Leaves the inputs on the GPU alone, and checks that they are what was last uploaded. */
static void assert_runs_right_on_gpu(struct gpu_job *gpu)
{
    size_t inputs = offsetof(struct job_data, y);
    struct job_data before = gpu->copy;

    assert_cuda(cuda.cuMemsetD8Async(gpu->address + inputs, 0xff, sizeof before - inputs, stream));
    assert_cuda(cuda.cuStreamSynchronize(stream));
    assert_ok(job_run(&gpu->job, PATIENT_MS));
    download(gpu);
    assert_memory_equal(&gpu->copy, &before, inputs);
    assert_true(job_is_right(&gpu->job));
}

static void assert_survives_kills(struct fixture *fixture, struct gpu_job *gpu)
{
    assert_runs_right_on_gpu(gpu);
    fixture_kill_executor(fixture);
    assert_runs_right_on_gpu(gpu);
    fixture_kill(fixture);
    fixture_start(fixture);
    assert_runs_right_on_gpu(gpu);
}

static void test_daemons_buffer(void **state)
{
    struct fixture *fixture = *state;
    struct gpu_job gpu;

    create_on_device(fixture, &gpu);
    gpu.job.request.flags = OVD_RUN_WAIT;
    assert_runs_right_on_gpu(&gpu);
    assert_string_equal(gpu.job.result.served_by, "rms_norm.cuda");
    assert_string_equal(gpu.job.result.device, ovd_device_name(fixture->client, 0));

    int fd = ovd_buffer_fd(gpu.job.buffer);
    assert_ok(ovd_buffer_release(gpu.job.buffer, PATIENT_MS));
    assert_int_equal(fcntl(fd, F_GETFD), -1);
    assert_int_equal(fixture_buffer_count(fixture), 0);
}

static void test_daemons_buffer_survives_kills(void **state)
{
    struct gpu_job gpu;

    create_on_device(*state, &gpu);
    assert_survives_kills(*state, &gpu);
}

static void test_own_allocation_survives_kills(void **state)
{
    struct fixture *fixture = *state;
    struct gpu_job gpu;
    uint64_t bytes = sizeof gpu.copy;
    char uuid[CUDA_UUID_BYTES];
    ovd_buffer *buffer;
    struct error err;
    int fd;

    assert_int_equal(cuda_device_uuid(device, uuid, &err), 0);
    assert_int_equal(cuda_vmm_create(device, &bytes, &fd, &err), 0);
    assert_int_equal(cuda_vmm_map(device, fd, bytes, &gpu.address, &err), 0);
    assert_ok(ovd_buffer_register_vmm(fixture->client, uuid, fd, bytes, PATIENT_MS, &buffer));
    assert_int_equal(close(fd), 0);
    job_init(&gpu.job, fixture->client, buffer, &gpu.copy);
    upload(&gpu);
    assert_survives_kills(fixture, &gpu);

    assert_ok(ovd_buffer_release(buffer, PATIENT_MS));
    download(&gpu);
    assert_true(job_is_right(&gpu.job));
    cuda_vmm_unmap(gpu.address, bytes);
}

static void test_refuses_bad_allocations(void **state)
{
    struct fixture *fixture = *state;
    ovd_client *client = fixture->client;
    int bogus = memfd_create("bogus", MFD_CLOEXEC), fd;
    uint64_t bytes = 1;
    ovd_buffer *buffer;
    struct gpu_job gpu;
    struct error err;

    assert_int_equal(cuda_vmm_create(device, &bytes, &fd, &err), 0);
    assert_fails(ovd_buffer_register_vmm(client, NULL, bogus, bytes, PATIENT_MS, &buffer),
                 OVD_ERR_INVALID, "");
    assert_fails(ovd_buffer_register_vmm(client, NULL, fd, 2 * bytes, PATIENT_MS, &buffer),
                 OVD_ERR_INVALID, "");
    assert_fails(ovd_buffer_register_vmm(client, NULL, fd, bytes + 1, PATIENT_MS, &buffer),
                 OVD_ERR_INVALID, "");
    close(bogus);
    close(fd);
    assert_int_equal(fixture_buffer_count(fixture), 0);

    create_on_device(fixture, &gpu);
    assert_runs_right_on_gpu(&gpu);
}

static void CUDA_CB hold_stream(void *gate)
{
    while (sem_wait(gate))
        continue;
}

static void test_waits_for_the_stream(void **state)
{
    __typeof__(cuLaunchHostFunc) *launch_host_function =
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchHostFunc");
    static sem_t gate;
    struct gpu_job gpu;

    create_on_device(*state, &gpu);
    gpu.job.request.flags = OVD_RUN_SYNC_STREAM;
    gpu.job.request.stream = stream;
    assert_runs_right_on_gpu(&gpu);
    /* The driver may load its memset kernel on first use, which a held stream would block. */
    assert_cuda(cuda.cuMemsetD8Async(gpu.address, 0x41, sizeof gpu.copy.x, stream));

    sem_init(&gate, 0, 0);
    assert_cuda(launch_host_function(stream, hold_stream, &gate));
    assert_cuda(cuda.cuMemsetD8Async(gpu.address, 0x40, sizeof gpu.copy.x, stream));
    job_start(&gpu.job, PATIENT_MS);

    uint64_t late_ns = clock_after_ms(BRIEF_MS + 2000);
    int rc = ovd_run(gpu.job.client, &gpu.job.request, BRIEF_MS, NULL);
    bool in_time = clock_now_ns() < late_ns, waiting = !gpu.job.done;
    sem_post(&gate);

    assert_int_equal(job_join(&gpu.job), 0);
    assert_fails(rc, OVD_ERR_TIMEOUT, "stream");
    assert_true(in_time && waiting);
    download(&gpu);
    assert_int_equal(*(unsigned char *)gpu.copy.x, 0x40);
    assert_true(job_is_right(&gpu.job));
}

/* The driver opens sockets of its own as it goes, which the check for leaks would count. */
static int teardown(void **state)
{
    struct fixture *fixture = *state;

    fixture->descriptors = -1;
    return fixture_teardown(state);
}

#define gpu_test(test) cmocka_unit_test_setup_teardown(test, fixture_setup, teardown)

static int make_stream(void **state)
{
    CUcontext context;

    (void)state;
    assert_cuda(cuda.cuDevicePrimaryCtxRetain(&context, device));
    assert_cuda(cuda.cuCtxSetCurrent(context));
    assert_cuda(cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        gpu_test(test_daemons_buffer),
        gpu_test(test_daemons_buffer_survives_kills),
        gpu_test(test_own_allocation_survives_kills),
        gpu_test(test_refuses_bad_allocations),
        gpu_test(test_waits_for_the_stream),
    };
    struct error err;

    if (cuda_load(&err) || cuda_check(cuda.cuDeviceGet(&device, 0), "cuDeviceGet", &err)) {
        printf("skipped: %s\n", err.message);
        return EXIT_SKIPPED;
    }
    setenv("OVD_TEST_BACKEND", "cuda", 1);
    return cmocka_run_group_tests(tests, make_stream, NULL);
}
