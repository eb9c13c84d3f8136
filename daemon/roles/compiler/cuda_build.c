#include "daemon/roles/compiler/cuda_build.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/text.h"
#include "daemon/roles/compiler/parameter_names.h"
#include "daemon/roles/compiler/ptx_parameters.h"
#include "daemon/roles/compiler/warp_delays.h"

#define CUBIN_ALIGN_BYTES 256

/*
 * printf passes its arguments in a stack frame, and a call of it or of assert can cause spills. The
 * limit on local memory is for the kernel's own work, which only a build without them can measure.
 */
static void measure_without_debugging(const Ovd__Compile *job, struct footprint *footprint)
{
    struct toolchain_output *quiet = alloc_zeroed(1, sizeof *quiet);
    struct error ignored;
    struct cubin cubin;

    if (!toolchain_compile_cuda(job, TOOLCHAIN_WITHOUT_DEBUGGING, quiet, &ignored) &&
        !cubin_open(&cubin, quiet->code, quiet->size, &ignored)) {
        uint32_t calls = footprint->calls;

        *footprint = footprint_measure(&cubin, quiet->log);
        footprint->calls = calls;
    }
    free(quiet->code);
    free(quiet->ptx);
    free(quiet);
}

static struct signature read_signature(const Ovd__Compile *job, size_t launch,
                                       const struct cubin *cubin,
                                       const struct toolchain_output *output)
{
    const char *name = job->kernels[launch];
    struct signature signature = {SIGNATURE_NO_KERNEL};
    struct cubin_kernel kernel;
    size_t cursor = 0;

    do {
        if (!cubin_next_kernel(cubin, &cursor, &kernel))
            return signature;
    } while (strcmp(kernel.name, name) != 0);
    signature.state = kernel.parameters_known ? SIGNATURE_KNOWN : SIGNATURE_UNKNOWN;
    signature.count = kernel.parameter_count;
    for (size_t i = 0; i < SIGNATURE_MAX_PARAMETERS; i++) {
        signature.parameters[i].bytes = kernel.parameter_bytes[i];
        signature.parameters[i].kind = output->parameter_kinds[launch][i];
    }
    if (output->ptx && !output->has_parameter_kinds)
        ptx_parameters_read(output->ptx, name, &signature);
    if (!job->prebuilt)
        parameter_names_find(job, name, &signature);
    return signature;
}

/* Appends a second cubin, whose warps are delayed. Trials do without one that cannot be built. */
static void append_delayed_copy(const Ovd__Compile *job, struct toolchain_output *output,
                                struct footprint *footprint)
{
    struct toolchain_output *delayed = alloc_zeroed(1, sizeof *delayed);
    char *ptx = warp_delays_insert(output->ptx);
    size_t offset = roundup(output->size, CUBIN_ALIGN_BYTES);
    struct error err;

    if (toolchain_compile_ptx(job, ptx, delayed, &err)) {
        text_append(output->log, sizeof output->log,
                    "ovd: trials will not delay this code's warps: %s\n", err.message);
    } else {
        output->code = alloc_resize(output->code, offset + delayed->size, 1);
        memset(output->code + output->size, 0, offset - output->size);
        memcpy(output->code + offset, delayed->code, delayed->size);
        output->size = offset + delayed->size;
        footprint->delayed_offset = (uint32_t)offset;
    }
    free(ptx);
    free(delayed->code);
    free(delayed);
}

int cuda_build(const Ovd__Compile *job, struct toolchain_output *output,
               struct footprint *footprint, struct error *err)
{
    _Static_assert(CUBIN_MAX_PARAMETERS >= SIGNATURE_MAX_PARAMETERS, "each has its size");
    uint64_t copy_until_ns = clock_after_ms(job->delayed_copy_ms);
    struct cubin cubin;
    int rc = job->prebuilt ? toolchain_take_prebuilt(job, output, err)
                           : toolchain_compile_cuda(job, TOOLCHAIN_AS_WRITTEN, output, err);

    if (rc)
        return rc;
    if (cubin_open(&cubin, output->code, output->size, err))
        return error_set(err, ERR_INVALID, "%s %s", job->source, err->message);
    *footprint = footprint_measure(&cubin, output->log);
    if (!job->prebuilt && footprint->calls && (footprint->stack_bytes || footprint->spill_bytes))
        measure_without_debugging(job, footprint);
    for (size_t i = 0; i < job->n_kernels; i++)
        footprint->signatures[i] = read_signature(job, i, &cubin, output);
    if (!job->prebuilt && output->ptx && clock_now_ns() < copy_until_ns)
        append_delayed_copy(job, output, footprint);
    return 0;
}
