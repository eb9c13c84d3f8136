#include "daemon/roles/backend/cuda_backend.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/text.h"
#include "daemon/children/footprint.h"
#include "daemon/children/machine.h"
#include "daemon/roles/backend/backup.h"
#include "daemon/roles/backend/cuda_blame.h"
#include "daemon/roles/backend/cuda_primitives.h"
#include "daemon/roles/backend/cuda_producer.h"
#include "daemon/roles/backend/cuda_staging.h"
#include "daemon/roles/backend/progress.h"
#include "kernels/contract/layout.h"
#include "kernels/launch/cuda_launch.h"
#include "kernels/launch/cuda_vmm.h"

#define COPY_BLOCKS 1024
#define COPY_THREADS 256
#define DEFAULT_STACK_BYTES 1024

/* An override's loaded code. Only a trial process loads the copy with delayed warps. */
struct modules {
    CUmodule plain, delayed;
};

static bool is_for_trials;
static CUdevice device;
static CUstream stream;
static CUevent started, ended;
static CUfunction copy_kernel;
static char old_driver[MACHINE_OLD_DRIVER_BYTES];
static CUmodule *references; /* in the order of op_table */

extern const char cuda_copy_image[];

static int load_copy_kernel(struct error *err)
{
    CUmodule module;
    CUresult result = cuda.cuModuleLoadData(&module, cuda_copy_image);

    if (!result)
        result = cuda.cuModuleGetFunction(&copy_kernel, module, "copy_elements");
    return cuda_check(result, "loading the copy kernel", err);
}

/* MPS and the compute mode may have changed since the daemon started, so each process checks. */
static int open_context(const Ovd__StartExecutor *request, bool *is_exclusive, struct error *err)
{
    if (cuda_load(err) || cuda_find_device(request->device, &device, err))
        return err->code;
    if (request->for_trials && cuda_device_is_under_mps(device))
        return error_set(err, ERR_UNSUPPORTED, MACHINE_WHY_MPS);
    *is_exclusive = cuda_device_is_exclusive(device);
    if (cuda_open_context(request->device, &device, &stream, err))
        return err->code;
    /*
     * Half of a new context's memory is a stack for every thread that the GPU can run, so free
     * that. The driver allocates a stack again when it can tell that a kernel needs one.
     */
    return cuda_check(cuda.cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 0), "giving up the stack", err);
}

static int open_device(const Ovd__StartExecutor *request, bool *is_exclusive, struct error *err)
{
    int rc = open_context(request, is_exclusive, err);
    size_t ops = 0;

    is_for_trials = request->for_trials;
    text_copy(old_driver, sizeof old_driver, request->old_driver);
    while (op_table[ops])
        ops++;
    references = alloc_zeroed(ops, sizeof(CUmodule));

    if (!rc)
        rc = cuda_check(cuda.cuEventCreate(&started, 0), "creating an event", err);
    if (!rc)
        rc = cuda_check(cuda.cuEventCreate(&ended, 0), "creating an event", err);
    for (size_t i = 0; !rc && i < ops; i++)
        rc = cuda_check(
            cuda.cuModuleLoadData(&references[i], op_table[i]->reference[BACKEND_CUDA].cuda_image),
            "loading the reference kernels", err);
    if (!rc)
        rc = load_copy_kernel(err);
    if (!rc && request->for_trials)
        rc = cuda_producer_open(err);
    return rc ? rc : cuda_primitives_open(device, stream, err);
}

static int map(int fd, uint64_t size, void **address, struct error *err)
{
    CUdeviceptr mapped = 0;
    int rc = cuda_vmm_map(device, fd, size, &mapped, err);

    *address = cuda_pointer(mapped);
    return rc;
}

static void unmap(void *address, uint64_t size)
{
    cuda_vmm_unmap((CUdeviceptr)address, size);
}

static int allocate(uint64_t *size, int *fd, struct error *err)
{
    CUdeviceptr address;
    int rc = cuda_vmm_create(device, size, fd, err);

    if (!rc)
        rc = cuda_vmm_map(device, *fd, *size, &address, err);
    if (rc)
        return rc;

    CUresult result = cuda.cuMemsetD8Async(address, 0, *size, stream);
    if (!result)
        result = cuda.cuStreamSynchronize(stream);
    cuda_vmm_unmap(address, *size);
    return cuda_check(result, "clearing the buffer", err);
}

/*
 * A driver that is older than NVRTC loads most of NVRTC's output, but may refuse correct code. So
 * on such a driver, a failure to load is not held against the override.
 */
static int blame_old_driver(int rc, Ovd__ChildVerdict *verdict, struct error *err)
{
    if (rc != ERR_DEVICE || !*old_driver)
        return rc;
    *verdict = OVD__CHILD_VERDICT__CHILD_BROKEN;
    return error_set(err, ERR_UNSUPPORTED, "%s: %s", old_driver, err->message);
}

static int load(int fd, void **code, Ovd__ChildVerdict *verdict, struct error *err)
{
    struct footprint footprint = {0};
    struct modules modules = {0};
    struct stat info;
    void *image = fstat(fd, &info)
                      ? MAP_FAILED
                      : mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, fd, 0);

    *verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
    if (image == MAP_FAILED)
        return error_set(err, ERR_SYSTEM, "cannot map the code: %m");

    CUresult result = cuda.cuModuleLoadData(&modules.plain, image);
    /*
     * The driver cannot know how deep code recurses. So code with a stack frame, or that calls
     * printf or assert, gets CUDA's default stack, as it would have in a client's process.
     */
    if (!result && footprint_read(fd, &footprint) && (footprint.stack_bytes || footprint.calls))
        cuda.cuCtxSetLimit(CU_LIMIT_STACK_SIZE, DEFAULT_STACK_BYTES);
    if (!result && is_for_trials && footprint.delayed_offset &&
        cuda.cuModuleLoadData(&modules.delayed, (char *)image + footprint.delayed_offset))
        modules.delayed = NULL;
    if (!result)
        *code = memcpy(alloc_zeroed(1, sizeof modules), &modules, sizeof modules);
    munmap(image, (size_t)info.st_size);
    *verdict = cuda_blame(result);
    return blame_old_driver(cuda_check(result, "loading the code", err), verdict, err);
}

static void unload(int fd, void *code)
{
    struct modules *modules = code;

    cuda.cuModuleUnload(modules->plain);
    if (modules->delayed)
        cuda.cuModuleUnload(modules->delayed);
    free(modules);
    close(fd);
}

static CUmodule module_of(const struct execution *execution)
{
    const struct modules *modules = execution->code;

    if (!modules)
        return references[op_index(execution->op)];
    return execution->delays_warps ? modules->delayed : modules->plain;
}

/* The delays take registers, which may leave too few for a large block. */
static bool can_delay_warps(const struct execution *execution)
{
    CUmodule module = ((const struct modules *)execution->code)->delayed;
    CUfunction kernels[OVD_MAX_LAUNCHES];
    struct error ignored;
    bool can = module && !cuda_launch_prepare(module, execution->plan, kernels, &ignored);

    for (uint32_t i = 0; can && i < execution->plan->launch_count; i++) {
        const uint32_t *block = execution->plan->launches[i].block;
        int most = 0;

        cuda.cuFuncGetAttribute(&most, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, kernels[i]);
        can = block[0] * block[1] * block[2] <= (uint32_t)most;
    }
    return can;
}

static int launch_and_wait(const struct execution *execution, const struct plan_memory *memory,
                           double *kernel_us, Ovd__ChildVerdict *verdict, struct error *err)
{
    CUfunction kernels[OVD_MAX_LAUNCHES];
    float ms = 0;
    int rc = cuda_launch_prepare(module_of(execution), execution->plan, kernels, err);

    if (rc) {
        *verdict = cuda_blame(rc == ERR_MEMORY ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_NOT_FOUND);
        return rc;
    }

    uint64_t started_ns = progress_mark(execution->phase);
    CUresult result = execution->gpu_clock ? cuda.cuEventRecord(started, stream) : CUDA_SUCCESS;
    if (!result)
        result = execution->producer
                     ? cuda_producer_launch(execution, kernels, memory, stream)
                     : cuda_launch(execution->plan, kernels, execution->problem, memory, stream);
    if (!result && execution->gpu_clock)
        result = cuda.cuEventRecord(ended, stream);
    /* Wait even if a launch failed: an earlier launch of the plan may still be running. */
    CUresult waited = cuda.cuStreamSynchronize(stream);
    *kernel_us = (double)(progress_mark(PHASE_OTHER) - started_ns) / 1000;

    result = waited ? waited : result;
    if (!result && execution->gpu_clock && !cuda.cuEventElapsedTime(&ms, started, ended))
        *kernel_us = ms * 1000.0;
    *verdict = cuda_blame(result);
    return cuda_check(result, "the kernel failed", err);
}

static int copy(const struct ovd_operand *operand, void *to, const void *from, struct error *err)
{
    struct ovd_layout walk = layout_by_address(&operand->layout);
    int64_t elements = layout_elements(&operand->layout), bytes = ovd_dtype_bytes(operand->dtype);
    CUlaunchConfig config = {COPY_BLOCKS, 1, 1, COPY_THREADS, 1, 1, .hStream = stream};
    void *parameters[] = {&to, &from, &walk, &elements, &bytes};
    CUresult result = layout_is_dense(&operand->layout)
                          ? cuda.cuMemcpyDtoDAsync((CUdeviceptr)to, (CUdeviceptr)from,
                                                   (size_t)(elements * bytes), stream)
                          : cuda.cuLaunchKernelEx(&config, copy_kernel, parameters, NULL);

    if (!result)
        result = cuda.cuStreamSynchronize(stream);
    return cuda_check(result, "copying an output", err);
}

/* For a step that runs no override code. Any failure but lack of memory ends this process. */
static int blame_machine(int rc, Ovd__ChildVerdict *verdict)
{
    *verdict =
        rc == ERR_MEMORY ? OVD__CHILD_VERDICT__CHILD_REFUSED : OVD__CHILD_VERDICT__CHILD_BROKEN;
    return rc;
}

static int run(const struct execution *execution, backend_launch *launch, double *kernel_us,
               Ovd__ChildVerdict *verdict, struct error *err)
{
    struct plan_memory memory = {0};
    int rc = blame_machine(staging_begin(execution, stream, &memory, err), verdict);

    if (!rc)
        rc = blame_machine(backup_save_or_restore(execution, &memory, copy, err), verdict);
    if (!rc)
        rc = launch(execution, &memory, kernel_us, verdict, err);
    if (!rc)
        rc = blame_machine(staging_copy_out(execution, stream, &memory, err), verdict);
    staging_end();
    return rc;
}

const struct executor_backend cuda_backend = {
    .load = load,
    .unload = unload,
    .run = run,
    .launch = launch_and_wait,
    .copy = copy,
    .primitives = &cuda_primitives,
    .allocate = allocate,
    .open = open_device,
    .map = map,
    .unmap = unmap,
    .can_delay_warps = can_delay_warps,
};
